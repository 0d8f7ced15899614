// Moves the bytes and markers of the copies that copy_pipeline.cpp queued. Nothing here calls the driver.
#include <algorithm>
#include <utility>

#include "server/tenancy.h"
#include "server/worker/copy_pipeline.h"

namespace fargpu::worker {

using protocol::ProtocolError;

Poller::Step CopyPipeline::poll() {
  const std::lock_guard lock(mutex_);
  if (pending_ == 0) return Poller::Step::kIdle;
  // An upload's source may be a download's target. So a stream's arrival at an upload is seen before the downloads
  // are looked at, and reported after them.
  std::vector<protocol::UploadReached> reached;
  bool moved = false;
  for (Ring& ring : uploads_) moved |= !ring.transfers.empty() && poll_upload(ring, reached);
  moved |= poll_downloads();
  for (const protocol::UploadReached& notice : reached) outbox_.post(notice);
  if (moved || !reached.empty()) return Poller::Step::kWorked;
  return starts_paired_download() ? Poller::Step::kEager : Poller::Step::kWaiting;
}

// Whether a paired download is in its first turn of the ring, where the link waits for each piece.
bool CopyPipeline::starts_paired_download() const {
  return std::ranges::any_of(downloads_, [](const Ring& ring) {
    if (ring.transfers.empty()) return false;
    const Transfer& transfer = *ring.transfers.front();
    return protocol::is_paired(ring.lane, transfer.passage) && !transfer.gated && transfer.handled < ring.lane.size;
  });
}

// Returns whether the GPU has moved. In a paired copy, it is as far as the first piece that is not done.
bool CopyPipeline::read_gpu(Ring& ring) {
  const uint64_t before = std::exchange(ring.gpu, ring.markers->gpu.get(ring.gpu));
  const auto current =
      std::ranges::partition_point(ring.transfers, [&](const auto& one) { return one->passage.end() <= ring.gpu; });
  if (current == ring.transfers.end() || !(*current)->paired || (*current)->orphaned) return ring.gpu != before;
  Transfer& transfer = **current;
  if (transfer.context->stopped) return ring.gpu != before;
  for (;; transfer.turn ^= 1) {
    const protocol::Piece piece = protocol::piece_after(ring.lane, transfer.passage, ring.gpu - transfer.passage.start);
    const uint64_t done = ring.markers->paired[transfer.turn].get(piece.start - transfer.shift) + transfer.shift;
    if (done < piece.end || piece.end == transfer.passage.end()) return ring.gpu != before;
    ring.gpu = piece.end;
  }
}

bool CopyPipeline::poll_upload(Ring& ring, std::vector<protocol::UploadReached>& reached) {
  const uint64_t before = ring.gpu;
  read_gpu(ring);
  while (!ring.transfers.empty()) {
    Transfer& transfer = *ring.transfers.front();
    const uint64_t end = transfer.passage.end();
    const bool orphaned = transfer.orphaned || (transfer.context && transfer.context->stopped);
    if (orphaned && ring.gpu < end) {
      ring.gpu = std::min(ring.network.position(), end);
      ring.markers->gpu.set(ring.gpu);
    }
    if (transfer.gated && (orphaned || ring.markers->reached.is(end))) {
      transfer.gated = false;
      reached.push_back({ring.number, end});
    }
    if (ring.gpu < end) break;
    ring.transfers.pop_front();
    --pending_;
  }
  if (ring.gpu != before) outbox_.post(protocol::UploadCredit{ring.number, ring.gpu});
  return ring.gpu != before;
}

bool CopyPipeline::poll_downloads() {
  // Read until nothing changes: if a download is seen as finished, so is each one that came before it in any lane.
  bool moved = false;
  for (bool changed = true; changed; moved |= changed) {
    changed = false;
    for (Ring& ring : downloads_) changed |= !ring.transfers.empty() && read_gpu(ring);
  }

  std::vector<std::pair<Ring*, Transfer*>> begun;
  for (Ring& ring : downloads_) {
    for (const auto& transfer : ring.transfers) {
      const bool orphaned = transfer->orphaned || (transfer->context && transfer->context->stopped);
      if (orphaned && ring.gpu >= transfer->passage.start && ring.gpu < transfer->passage.end()) {
        transfer->failed = true;
        ring.gpu = transfer->passage.end();
        ring.markers->gpu.set(ring.gpu);
      }
      if (ring.gpu <= transfer->passage.start) break;
      begun.emplace_back(&ring, transfer.get());
    }
  }
  std::ranges::sort(begun, {}, [](const auto& entry) { return entry.second->serial; });
  for (const auto& [ring, transfer] : begun) forward(*ring, *transfer);

  for (Ring& ring : downloads_) {
    while (!ring.transfers.empty() && ring.transfers.front()->handled == ring.transfers.front()->passage.bytes) {
      ring.transfers.pop_front();
      --pending_;
    }
  }
  return moved;
}

void CopyPipeline::forward(Ring& ring, Transfer& transfer) {
  const protocol::Passage& passage = transfer.passage;
  if (transfer.gated && !std::exchange(transfer.announced, true)) {
    outbox_.post(protocol::DownloadReached{ring.number, passage.start});
  }
  while (transfer.handled < passage.bytes && (!transfer.gated || transfer.failed)) {
    const protocol::Piece piece = protocol::piece_after(ring.lane, passage, transfer.handled);
    if (piece.end > ring.gpu) break;
    const Bytes data = transfer.direct != 0 ? Bytes(pointer_to(transfer.direct + piece.skipped), piece.size)
                                            : staging_.region().bytes().subspan(piece.offset, piece.size);
    if (transfer.failed) {
      release(ring, piece.start, piece.end);
    } else if (passage.bytes <= protocol::kInlineCopy && transfer.direct == 0) {
      outbox_.post(protocol::DownloadBytes{ring.number}, data);
      release(ring, piece.start, piece.end);
    } else {
      ring.in_flight.emplace(piece.start, piece.end);
      count_sent(data.size());
      link_.write(
          {data, transfer.target, transfer.offset + piece.skipped, protocol::Tag{ring.number, piece.start}.encode()});
    }
    transfer.handled += piece.size;
    if (!transfer.failed) transfer.sent += piece.size;
  }
  // A fenced download ends before its bytes leave: the client allows it, and then waits for them.
  if (ring.gpu >= passage.end() && !std::exchange(transfer.ended, true)) {
    outbox_.post(protocol::DownloadEnded{ring.number, transfer.failed ? transfer.sent : passage.bytes});
  }
}

void CopyPipeline::release(Ring& ring, uint64_t start, uint64_t end) {
  ring.network.finish(start, end);
  ring.markers->network.set(ring.network.position());
}

void CopyPipeline::allow(const protocol::AllowDownload& message) {
  const std::lock_guard lock(mutex_);
  for (const auto& transfer : ring_at(downloads_, message.lane).transfers) {
    if (transfer->passage.start != message.start) continue;
    transfer->gated = false;
    poll_downloads();
    return;
  }
}

void CopyPipeline::on_landed(protocol::Tag tag, size_t size) {
  const std::lock_guard lock(mutex_);
  Ring& ring = ring_at(uploads_, tag.lane);
  if (tag.position < ring.network.position() || tag.position >= ring.next + ring.lane.size) {
    throw ProtocolError("a piece of an upload lies outside its lane's free space");
  }
  release(ring, tag.position, tag.position + round_up(size, protocol::kPositionUnit));
}

void CopyPipeline::on_sent(protocol::Tag tag) {
  const std::lock_guard lock(mutex_);
  Ring& ring = downloads_[tag.lane];
  const auto piece = ring.in_flight.extract(tag.position);
  release(ring, piece.key(), piece.mapped());
}

}  // namespace fargpu::worker
