#include "server/worker/path_end.h"

#include <algorithm>
#include <utility>

#include "common/thread.h"
#include "server/worker/pump_pace.h"

namespace fargpu::worker {
namespace {

using protocol::PathPlan;
using protocol::ProtocolError;

uint64_t lane_size(const PathPlan& plan) { return plan.lane.chunk * plan.lane.depth; }

int numa_node_of(const Driver& driver, const Context& context) {
  int node = -1;
  driver.cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, context.device);
  return node;
}

template <class Message>
Message receive_from(transport::Channel& channel) {
  Message message;
  for (MutableBytes rest = mutable_bytes_of(message); !rest.empty();) rest = rest.subspan(channel.receive(rest, {}));
  return message;
}

}  // namespace

PathEnd::PathEnd(Worker& worker, std::shared_ptr<Context> context, const PathPlan& plan,
                 std::unique_ptr<transport::Link> link)
    : worker_(worker),
      context_(std::move(context)),
      id_(plan.path),
      source_(plan.source != 0),
      link_(std::move(link)),
      staging_(worker.driver, *link_, PathPlan::kLanes * lane_size(plan), 2 * PathPlan::kLanes,
               numa_node_of(worker.driver, *context_)) {
  for (uint64_t number = 0; number < PathPlan::kLanes; ++number) {
    // Cut as an upload is: small pieces first, so that all three stages are soon at work.
    const protocol::Lane lane{number * lane_size(plan), lane_size(plan), plan.lane.chunk, true, false};
    rings_.push_back({lane, &staging_.markers(2 * number), &staging_.markers(2 * number + 1), {number}});
  }
  if (const CUresult status = staging_.pin(context_->real); status != CUDA_SUCCESS) {
    throw Error(text("cannot pin its staging memory: {}", protocol::describe(status)));
  }
  pump_ = std::make_unique<Poller>("fargpu-path", kPumpPace, [this] { return poll(); });
  link_->start(*this);
  // Before any credit. If it fails, so does the reader.
  tell_peer(bytes_of(staging_.region().key()));
  reader_ = start_thread("fargpu-peer", [this] { read_peer(); });
}

PathEnd::~PathEnd() {
  // The source's stream may still wait for the last credit.
  poll();
  end();
  reader_.join();
  pump_.reset();
  const RelaxedCapture relaxed(worker_.driver);
  staging_.unpin();
}

CUresult PathEnd::queue(const CopyPipeline::Site& site, const protocol::PathCopy& message) {
  const protocol::DeviceSide& device = message.device;
  if (message.lane >= rings_.size() || !protocol::span_of(device.place, device.extent) ||
      device.extent.bytes() >= protocol::kLargestCopy || site.context != context_) {
    throw ProtocolError("a copy between servers has an impossible shape, lane or context");
  }
  Ring& ring = rings_[message.lane];
  protocol::Passage passage{0, device.extent.bytes()};
  {
    const std::lock_guard lock(mutex_);
    if (ended_) return worker_.outbox.post(protocol::PathEnded{id_, message.asker}), CUDA_SUCCESS;
    passage.start = ring.next;
    ring.next = passage.end();
    ring.transfers.push_back({passage, message.asker});
  }
  pump_->hurry();
  const CUresult status = site.status != CUDA_SUCCESS ? site.status : queue_half(ring, passage, device, site.stream);
  if (status != CUDA_SUCCESS) end();
  return status;
}

CUresult PathEnd::queue_half(Ring& ring, const protocol::Passage& passage, const protocol::DeviceSide& device,
                             CUstream stream) {
  if (source_) {
    FARGPU_TRY(staging_.queue_wait(stream, ring.target->reached, passage.end()));
  } else {
    FARGPU_TRY(staging_.queue_wait(stream, ring.own->gpu, passage.start));
    FARGPU_TRY(staging_.queue_write(stream, ring.own->reached, passage.end()));
  }
  for (uint64_t skipped = 0; skipped < passage.bytes;) {
    const protocol::Piece piece = protocol::piece_after(ring.lane, passage, skipped);
    FARGPU_TRY(queue_piece(ring, piece, device, stream));
    skipped += piece.size;
  }
  if (!source_) return CUDA_SUCCESS;
  FARGPU_TRY(staging_.queue_wait(stream, ring.target->gpu, passage.end()));
  return staging_.queue_write(stream, ring.own->reached, passage.end());
}

CUresult PathEnd::queue_piece(Ring& ring, const protocol::Piece& piece, const protocol::DeviceSide& device,
                              CUstream stream) {
  if (!source_) {
    FARGPU_TRY(staging_.queue_wait(stream, ring.own->network, piece.end));
  } else if (piece.end > ring.lane.size) {
    FARGPU_TRY(staging_.queue_wait(stream, ring.own->network, piece.end - ring.lane.size));
  }
  const uint64_t memory = address_of(staging_.region().bytes().data()) + piece.offset;
  CUresult status = CUDA_SUCCESS;
  const auto queue_part = [&](const protocol::Place& place, const protocol::Extent& part, uint64_t before) {
    if (status != CUDA_SUCCESS) return;
    const protocol::Place slot = protocol::packed(memory + before, part);
    status = source_ ? queue_copy(worker_.driver, Direction::kDownload, slot, place, part, stream)
                     : queue_copy(worker_.driver, Direction::kUpload, place, slot, part, stream);
  };
  protocol::for_each_part(device.place, device.extent, piece.skipped, piece.size, queue_part);
  FARGPU_TRY(status);
  return staging_.queue_write(stream, ring.own->gpu, piece.end);
}

Poller::Step PathEnd::poll() {
  const std::lock_guard in_order(poll_mutex_);
  std::vector<Credit> credits;
  bool moved = false;
  bool waiting = false;
  bool broken = context_->stopped;
  {
    const std::lock_guard lock(mutex_);
    if (ended_) return Poller::Step::kIdle;
    for (Ring& ring : rings_) {
      if (ring.transfers.empty()) continue;
      ring.gpu = ring.own->gpu.get(ring.gpu);
      if (source_) {
        moved |= send_pieces(ring);
      } else if (note_credit(ring)) {
        credits.push_back(ring.credit);
      }
      while (!ring.transfers.empty() && ring.transfers.front().passage.end() <= ring.credit.emptied) {
        ring.transfers.pop_front();
      }
      waiting |= !ring.transfers.empty();
    }
    broken |= peer_erred_;
  }
  if (!credits.empty()) tell_peer(std::as_bytes(std::span(credits)));
  if (broken) end();
  if (moved || !credits.empty()) return Poller::Step::kWorked;
  return waiting ? Poller::Step::kWaiting : Poller::Step::kIdle;
}

// Only the oldest copy can have pieces: the target comes to the next when it has emptied the lane.
bool PathEnd::send_pieces(Ring& ring) {
  Transfer& transfer = ring.transfers.front();
  const uint64_t before = transfer.written;
  while (transfer.written < transfer.passage.bytes) {
    const protocol::Piece piece = protocol::piece_after(ring.lane, transfer.passage, transfer.written);
    if (piece.end > ring.gpu || piece.end > ring.credit.emptied + ring.lane.size) break;
    ring.in_flight.emplace(piece.start, piece.end);
    link_->write({staging_.region().bytes().subspan(piece.offset, piece.size), target_key_, piece.offset,
                  protocol::Tag{static_cast<uint32_t>(ring.credit.lane), piece.start}.encode()});
    transfer.written += piece.size;
  }
  return transfer.written != before;
}

bool PathEnd::note_credit(Ring& ring) {
  const Credit before = ring.credit;
  ring.credit.reached = ring.own->reached.get(before.reached);
  ring.credit.emptied = ring.gpu;
  return ring.credit.reached != before.reached || ring.credit.emptied != before.emptied;
}

void PathEnd::tell_peer(Bytes message) {
  try {
    link_->channel(transport::ChannelId::kControl).send(message);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): read_peer() gets the same error.
  }
}

// What the peer sent before it closed comes before the error, so only this thread may take the link for lost.
void PathEnd::read_peer() {
  transport::Channel& control = link_->channel(transport::ChannelId::kControl);
  try {
    const auto key = receive_from<transport::RegionKey>(control);
    for (;;) {
      const auto credit = receive_from<Credit>(control);
      if (!source_ || credit.lane >= rings_.size()) break;
      {
        const std::lock_guard lock(mutex_);
        if (ended_) break;
        Ring& ring = rings_[credit.lane];
        target_key_ = key;
        ring.credit = credit;
        ring.target->reached.set(credit.reached);
        ring.target->gpu.set(credit.emptied);
      }
      pump_->hurry();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the client hears that the path has ended.
  }
  end();
}

void PathEnd::end() {
  std::call_once(closed_, [this] { link_->close(); });
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(ended_, true)) return;
    worker_.outbox.post(protocol::PathEnded{id_, 0});
    for (Ring& ring : rings_) {
      const uint64_t safe = source_ ? ring.credit.emptied : ring.network.position();
      for (const Transfer& transfer : std::exchange(ring.transfers, {})) {
        if (transfer.passage.end() > safe) worker_.outbox.post(protocol::PathEnded{id_, transfer.asker});
      }
      for (Marker* marker : {&ring.own->network, &ring.target->reached, &ring.target->gpu}) marker->set(ring.next);
    }
  }
  guarded([this] { worker_.outbox.flush(); });
}

bool PathEnd::spent() {
  const std::lock_guard lock(mutex_);
  return ended_ && std::ranges::all_of(rings_, [this](const Ring& ring) {
           return (source_ ? ring.own->reached : ring.own->gpu).is(ring.next);
         });
}

bool PathEnd::busy() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(rings_, [](const Ring& ring) { return !ring.transfers.empty(); });
}

void PathEnd::move_network(Ring& ring, uint64_t start, uint64_t end) {
  ring.network.finish(start, end);
  ring.own->network.set(ring.network.position());
}

void PathEnd::on_sent(uint64_t tag) {
  const auto piece = protocol::Tag::decode(tag);
  const std::lock_guard lock(mutex_);
  Ring& ring = rings_[piece.lane];
  move_network(ring, piece.position, ring.in_flight.extract(piece.position).mapped());
}

void PathEnd::on_landed(uint64_t tag, size_t size) {
  const auto piece = protocol::Tag::decode(tag);
  const uint64_t end = piece.position + round_up(size, protocol::kPositionUnit);
  const std::lock_guard lock(mutex_);
  Ring* ring = source_ || piece.lane >= rings_.size() ? nullptr : &rings_[piece.lane];
  if (ring != nullptr && piece.position >= ring->network.position() && end <= ring->next) {
    move_network(*ring, piece.position, end);
  } else {
    peer_erred_ = true;  // A callback may not close its own link.
  }
}

void PathEnd::on_failed(const std::string& /*reason*/) {}

}  // namespace fargpu::worker
