#include "transport/verbs/courier.h"

#include <bit>

#include "transport/region_table.h"
#include "transport/verbs/port_watch.h"

namespace fargpu::transport::verbs {
namespace {

// 160 us of a 400 Gb/s port, which covers a wake-up. Beyond it, parcels wait for whichever rail is free first.
constexpr size_t kBytesInFlight = 8 * kMiB;
// A little over the time between two full parcels on such a port.
constexpr std::chrono::microseconds kSpin{30};
// A disabled queue pair flushes at once, unless its adapter is dead.
constexpr std::chrono::seconds kCourierFlushPatience{1};

bool has(RailSet rails, const Rail& rail) { return (rails >> rail.index & 1) != 0; }

}  // namespace

Courier::Courier(Fabric& fabric, std::array<RingChannel*, 2> channels, Lifeline& lifeline, Recipient recipient)
    : fabric_(fabric), channels_(channels), lifeline_(lifeline), recipient_(std::move(recipient)) {}

void Courier::start() {
  thread_ = lifeline_.spawn("fargpu-courier", [this] { run(); });
}

void Courier::send(Parcel parcel) {
  const std::lock_guard lock(mutex_);
  if (retired_ == fabric_.all_rails()) return;
  if (parcel.data.empty()) {
    waiting_.push_front(std::move(parcel));  // A freed slot must not wait for our own data.
  } else {
    waiting_.push_back(std::move(parcel));
  }
  pump();
}

void Courier::stop() {
  fabric_.courier_bell().ring();
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  retired_ = fabric_.all_rails();
  for (Rail& rail : fabric_.rails()) {
    for (QueuePair& lane : rail.lanes) lane.disable();
    rail.lanes[kBulkLane].destroy();
  }
  waiting_.clear();
  tracks_ = {};
}

void Courier::pump() {
  while (!waiting_.empty()) {
    Rail* idlest = nullptr;
    for (Rail& rail : fabric_.rails()) {
      const Track& track = tracks_[rail.index];
      if (has(retired_, rail) || track.in_flight.size() == kParcelDepth) continue;
      if (idlest == nullptr || track.bytes_in_flight < tracks_[idlest->index].bytes_in_flight) idlest = &rail;
    }
    if (idlest == nullptr) return;
    Track& track = tracks_[idlest->index];
    if (track.bytes_in_flight >= kBytesInFlight && !waiting_.front().data.empty()) return;
    const Parcel& parcel = track.in_flight.emplace_back(std::move(waiting_.front()));
    waiting_.pop_front();
    track.bytes_in_flight += parcel.data.size();

    const Envelope envelope{.manifest = parcel.manifest};
    const std::array requests{Request{.data = parcel.data,
                                      .local_key = parcel.local_keys[idlest->index],
                                      .remote_address = parcel.target.address,
                                      .remote_key = parcel.target.keys[idlest->index],
                                      .id = WorkId{WorkId::Kind::kData}.packed(),
                                      .may_inline = false},
                              Request{.opcode = IBV_WR_SEND,
                                      .data = bytes_of(envelope),
                                      .id = WorkId{WorkId::Kind::kParcel}.packed(),
                                      .signalled = true}};
    fabric_.post(*idlest, kBulkLane, std::span(requests).last(parcel.data.empty() ? 1 : 2));
  }
}

void Courier::run() {
  Spinner spinner;
  PortWatch ports(fabric_);
  while (!lifeline_.ended()) {
    const RailSet doomed = (fabric_.condemned() | peer_fence_.retired) & ~retired_;
    if (doomed != 0) {
      retire(doomed);
    } else if (const RailSet fenced = peer_fence_.retired & ~settled_; fenced != 0) {
      const int index = std::countr_zero(fenced);
      settle(fabric_.rails()[index], peer_fence_.received[index]);
    } else if (!spinner.spin(kSpin, [this] { return poll(); })) {
      for (const Rail& rail : fabric_.rails()) rail.work.arm();
      if (poll()) continue;
      fabric_.sleep([](const Rail& rail) -> auto& { return rail.work; }, fabric_.courier_bell(), ports.descriptors(),
                    ports.due());
      fabric_.courier_bell().clear();
      if (const Rail* down = ports.review()) {
        cause_ = text(" ({}: the port is down)", down->port.name());
        fabric_.condemn(*down);
      }
    }
  }
}

bool Courier::poll() {
  bool any = false;
  for (Rail& rail : fabric_.rails()) any |= poll(rail);
  return any;
}

bool Courier::poll(Rail& rail) {
  std::array<ibv_wc, 16> batch;
  const auto completions = rail.work.poll(batch);
  if (!completions) {
    fabric_.condemn(rail);
    return false;
  }
  for (const ibv_wc& completion : *completions) complete(rail, completion);
  return !completions->empty();
}

void Courier::complete(Rail& rail, const ibv_wc& completion) {
  const WorkId id = WorkId::of(completion);
  // Another rail would refuse these just the same.
  if (completion.status == IBV_WC_REM_ACCESS_ERR) reject_stray_write();
  if (completion.status == IBV_WC_LOC_LEN_ERR) throw LinkError("the other end sent an oversized message");
  if (completion.status != IBV_WC_SUCCESS) {
    if (id.kind == WorkId::Kind::kEnvelope) tracks_[rail.index].flushed = true;
    if (completion.status != IBV_WC_WR_FLUSH_ERR) {
      cause_ = text(" ({}: {})", rail.port.name(), ibverbs().ibv_wc_status_str(completion.status));
    }
    fabric_.condemn(rail);
  } else if (id.kind == WorkId::Kind::kCalls || id.kind == WorkId::Kind::kControl) {
    channels_[static_cast<size_t>(id.kind)]->on_completed(rail, id.number);
  } else if (id.kind == WorkId::Kind::kParcel && !has(settled_, rail)) {
    deliver_oldest(rail);
  } else if (id.kind == WorkId::Kind::kEnvelope && !tracks_[rail.index].flushed) {
    open_envelope(rail, id.number, completion.opcode == IBV_WC_RECV ? completion.byte_len : 0);
  }
}

void Courier::open_envelope(Rail& rail, uint32_t number, size_t size) {
  const Envelope envelope = fabric_.envelope(rail, number);
  if (size != sizeof envelope || envelope.retired >= fabric_.all_rails()) {
    throw LinkError("the other end sent a malformed message");
  }
  if (!fabric_.expect_envelope(rail, number)) fabric_.condemn(rail);
  if (envelope.retired == 0) {
    ++tracks_[rail.index].received;
    recipient_(envelope.manifest);
  } else if ((envelope.retired & peer_fence_.retired) == peer_fence_.retired) {
    peer_fence_ = envelope;  // Each fence says all that earlier ones did, and they may come in any order.
  }
}

void Courier::deliver_oldest(const Rail& rail) {
  Track& track = tracks_[rail.index];
  std::function<void()> on_delivered;
  {
    const std::lock_guard lock(mutex_);
    if (track.in_flight.empty()) throw LinkError("the other end counted writes that were never sent");
    on_delivered = std::move(track.in_flight.front().on_delivered);
    track.bytes_in_flight -= track.in_flight.front().data.size();
    track.in_flight.pop_front();
    ++track.delivered;
    pump();
  }
  if (on_delivered) on_delivered();
}

void Courier::retire(RailSet rails) {
  {
    const std::lock_guard lock(mutex_);
    retired_ |= rails;
  }
  if (retired_ == fabric_.all_rails()) {
    throw Outage(text("every RDMA rail has failed{}; check the other end's host and the fabric", cause_));
  }
  Envelope fence{.retired = retired_};
  for (Rail& rail : fabric_.rails()) {
    Track& track = tracks_[rail.index];
    if (has(rails, rail)) {
      for (QueuePair& lane : rail.lanes) lane.disable();
      for (const auto deadline = Clock::now() + kCourierFlushPatience; !track.flushed;) {
        if (poll(rail)) continue;
        if (Clock::now() > deadline) break;
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      track.flushed = true;
    }
    fence.received[rail.index] = track.received;
  }
  const Request request{
      .opcode = IBV_WR_SEND, .data = bytes_of(fence), .id = WorkId{WorkId::Kind::kFence}.packed(), .signalled = true};
  const std::lock_guard lock(mutex_);
  for (Rail& rail : fabric_.rails()) {
    if (!has(retired_, rail)) fabric_.post(rail, kBulkLane, {&request, 1});
  }
}

void Courier::settle(Rail& rail, uint32_t received_by_peer) {
  Track& track = tracks_[rail.index];
  settled_ |= RailSet{1} << rail.index;
  while (track.delivered != received_by_peer) deliver_oldest(rail);  // Only their acknowledgements were lost.
  {
    const std::lock_guard lock(mutex_);
    for (; !track.in_flight.empty(); track.in_flight.pop_back()) waiting_.push_front(std::move(track.in_flight.back()));
    pump();
  }
  for (RingChannel* channel : channels_) channel->reroute(rail, fabric_.rails()[std::countr_one(retired_)]);
}

}  // namespace fargpu::transport::verbs
