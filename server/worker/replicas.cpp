#include "server/worker/replicas.h"

#include <cstring>
#include <new>
#include <utility>

#include "common/fixed_mapping.h"
#include "protocol/status.h"
#include "server/worker/worker.h"

namespace fargpu::worker {
namespace {

using namespace protocol;

// Bounds the changes that wait in the outbox.
constexpr size_t kMostUnflushed = 512 * kKiB;
// The driver carves small managed allocations out of 2 MiB blocks that it reuses. Larger ones are fresh pages, which
// are zeroed and stay untouched until a kernel needs them.
constexpr size_t kLargestReusedManaged = 4 * kMiB;
constexpr uint64_t kEndOfUserAddresses = uint64_t{1} << 47;

}  // namespace

Replicas::Replicas(const Driver& driver, Outbox& outbox, std::function<void()> post_downloads)
    : driver_(driver), outbox_(outbox), post_downloads_(std::move(post_downloads)), reader_(driver) {}

bool Replicas::on_control(Frame& frame) {
  switch (frame.id) {
    case OpenReplica::kId:
      open(frame.payload.get<OpenReplica>());
      return true;
    case ReplicaChanges::kId:
      frame.payload.get<ReplicaChanges>();
      apply(frame.payload);
      return true;
    case EndRound::kId: {
      const auto ended = frame.payload.get<EndRound>();
      finished_ = ended.finished;
      const std::lock_guard lock(mutex_);
      round_ = ended.round;
      round_ended_.notify_all();
      return true;
    }
    default:
      return false;
  }
}

void Replicas::open(const OpenReplica& message) {
  if (message.size == 0 || message.address >= kEndOfUserAddresses || message.size >= kEndOfUserAddresses) {
    throw ProtocolError("a replica has an impossible range");
  }
  const std::lock_guard lock(mutex_);
  const MutableBytes bytes = pages_.map(message.address, message.size, message.movable != 0);
  if (bytes.empty()) return refuse(message.replica, "its worker uses those addresses, or has too little memory");
  const bool read_only = message.read_only != 0;
  try {
    set_.add(std::make_shared<Replica>(message.replica, bytes, Replica::Role::kFollower,
                                       read_only ? Replica::Access::kOnlyWrites : Replica::Access::kReadWrite));
  } catch (const std::bad_alloc&) {
    pages_.unmap(bytes);
    return refuse(message.replica, "it has too little memory");
  }
  entries_[message.replica] = {.bytes = bytes, .read_only = read_only};
  unpinned_.push_back(message.replica);
}

void Replicas::refuse(uint64_t id, const std::string& reason) {
  outbox_.post(ReplicaPlaced{id, 0}, std::as_bytes(std::span(reason)));
}

void Replicas::apply(Decoder differences) {
  for (Difference difference; !differences.empty();) {
    difference.decode(differences);
    const ReplicaRef replica = set_.find(difference.replica);
    if (!replica) continue;
    // Notices about a replica are posted under its lock, so their order tells the client which differences crossed.
    const std::lock_guard lock(replica->mutex);
    replica->apply(difference);
    outbox_.post(ChangesApplied{difference.replica, difference.piece()});
    unflushed_ += sizeof(ChangesApplied);
  }
}

void Replicas::await_round(uint64_t round, const Context* context) {
  std::unique_lock lock(mutex_);
  round_ended_.wait(lock, [&] { return round_ >= round; });
  if (context == nullptr) return;
  awaited_ = round;
  if (!watcher_) {
    watcher_.emplace("fargpu-flags", kFlagPace, [this] {
      Poller::Step step = Poller::Step::kIdle;
      guarded([&] { step = watch(); });
      return step;
    });
  }
  watcher_->wake();
  if (context->stopped) return;
  const std::vector<uint64_t> unpinned = std::exchange(unpinned_, {});
  lock.unlock();
  for (const uint64_t id : unpinned) pin(id, *context);
}

void Replicas::pin(uint64_t id, const Context& context) {
  const std::optional<Entry> entry = find(id);
  if (!entry) return;
  const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                         (entry->read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
  const RelaxedCapture relaxed(driver_);
  CUresult status = driver_.cuMemHostRegister(entry->bytes.data(), entry->bytes.size(), flags);
  CUdeviceptr address = 0;
  if (status == CUDA_SUCCESS) {
    status = driver_.cuMemHostGetDevicePointer(&address, entry->bytes.data(), 0);
    if (status == CUDA_SUCCESS && address != address_of(entry->bytes.data())) status = CUDA_ERROR_NOT_MAPPED;
    if (status != CUDA_SUCCESS) driver_.cuMemHostUnregister(entry->bytes.data());
  }
  if (status != CUDA_SUCCESS) {
    close({id, 0});
    return refuse(id, text("its driver cannot pin it there: {}", describe(status)));
  }
  const std::lock_guard lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) found->second.pinned_in = context.id;
  outbox_.post(ReplicaPlaced{id, address});
}

CUresult Replicas::allocate_managed(const AllocateManaged& message, const std::shared_ptr<Context>& context,
                                    CUdeviceptr& address) {
  FARGPU_TRY(driver_.cuMemAllocManaged(&address, message.size, static_cast<unsigned>(message.flags)));
  const MutableBytes bytes(pointer_to(address), message.size);
  if (bytes.size() <= kLargestReusedManaged) std::memset(bytes.data(), 0, bytes.size());
  try {
    add_managed(message.replica, {bytes, context, true});
  } catch (const std::bad_alloc&) {
    driver_.cuMemFree(address);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return CUDA_SUCCESS;
}

CUresult Replicas::adopt_managed(const AdoptManaged& message, const std::shared_ptr<Context>& context) {
  if (message.size == 0 || message.size >= kEndOfUserAddresses)
    throw ProtocolError("a variable has an impossible size");
  {
    const std::lock_guard lock(mutex_);
    const auto variable = variables_.find(message.address);
    if (variable == variables_.end() || variable->second.size < message.size) return CUDA_ERROR_INVALID_VALUE;
  }
  uint64_t managed = 0;
  FARGPU_TRY(driver_.cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, message.address));
  if (managed == 0) return CUDA_ERROR_INVALID_VALUE;
  if (!set_.find(message.replica)) add_managed(message.replica, {{pointer_to(message.address), message.size}, context});
  if (const ReplicaRef replica = set_.find(message.replica)) report(*replica, nullptr);
  return CUDA_SUCCESS;
}

// Large managed memory is not watched: each look would take pages away from the kernel that is using them.
void Replicas::add_managed(uint64_t id, const Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (managed_.contains(address_of(entry.bytes.data()))) throw ProtocolError("managed memory has two replicas");
  set_.add(std::make_shared<Replica>(id, entry.bytes, Replica::Role::kFollower),
           entry.bytes.size() <= ReplicaSet::kSmall);
  entries_[id] = entry;
  managed_[address_of(entry.bytes.data())] = id;
}

void Replicas::note_variable(CUdeviceptr address, const Variable& variable) {
  const std::lock_guard lock(mutex_);
  variables_[address] = variable;
}

void Replicas::end_variables(HandleId owner) {
  if (owner == 0) return;
  std::vector<uint64_t> ended;
  std::unique_lock lock(mutex_);
  std::erase_if(variables_, [&](const auto& entry) {
    if (entry.second.code != owner && entry.second.context != owner) return false;
    if (const auto found = managed_.find(entry.first); found != managed_.end()) ended.push_back(found->second);
    return true;
  });
  lock.unlock();
  for (const uint64_t id : ended) take(id);
}

bool Replicas::has_managed(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  return managed_.contains(address);
}

std::optional<Replicas::Entry> Replicas::find(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Replicas::Entry> Replicas::take(uint64_t id) {
  // No copy of it is on its way once the reader is free.
  const std::lock_guard reading(reader_.mutex);
  set_.remove(id);
  const std::lock_guard lock(mutex_);
  auto taken = entries_.extract(id);
  if (taken.empty()) return std::nullopt;
  if (taken.mapped().managed_in) managed_.erase(address_of(taken.mapped().bytes.data()));
  return std::move(taken.mapped());
}

CUresult Replicas::close(const CloseReplica& message) {
  await_round(message.round, nullptr);
  const std::optional<Entry> entry = take(message.replica);
  if (!entry) return CUDA_SUCCESS;
  const RelaxedCapture relaxed(driver_);
  if (entry->managed_in) return entry->allocated ? driver_.cuMemFree(address_of(entry->bytes.data())) : CUDA_SUCCESS;
  if (entry->pinned_in != 0) driver_.cuMemHostUnregister(entry->bytes.data());
  const std::lock_guard lock(mutex_);
  pages_.unmap(entry->bytes);
  return CUDA_SUCCESS;
}

std::shared_ptr<std::byte> Replicas::alias(uint64_t address, MutableBytes shared) {
  if (address % PageUse::kPageBytes != 0 || address >= kEndOfUserAddresses) return nullptr;
  std::unique_lock lock(mutex_);
  const MutableBytes place = pages_.map(address, round_up(shared.size(), PageUse::kPageBytes), false);
  lock.unlock();
  if (place.empty()) return nullptr;
  const std::shared_ptr<std::byte> alias(place.data(), [this, place](std::byte* /*start*/) {
    const std::lock_guard unmapping(mutex_);
    pages_.unmap(place);
  });
  return alias_over(place.data(), shared) ? alias : nullptr;
}

// Pinned memory may outlive the context that happened to register it. The next round's context then does.
void Replicas::leave(const Context& context) {
  end_variables(context.id);
  std::vector<uint64_t> managed;
  std::vector<std::byte*> pinned;
  std::unique_lock lock(mutex_);
  for (auto& [id, entry] : entries_) {
    const Context* home = entry.managed_in.get();
    // A primary context may be open under several handles, and closing any of them resets it.
    const bool reset =
        home != nullptr && context.primary && home->device == context.device && (home->primary || home->green_of != 0);
    if (reset || (home != nullptr && home->id == context.id)) managed.push_back(id);
    if (entry.pinned_in != context.id) continue;
    entry.pinned_in = 0;
    unpinned_.push_back(id);
    pinned.push_back(entry.bytes.data());
  }
  lock.unlock();
  for (const uint64_t id : managed) take(id);
  for (std::byte* start : pinned) driver_.cuMemHostUnregister(start);
  reader_.leave(context);
}

void Replicas::report_all(bool may_call_driver) {
  for (const ReplicaRef& replica : set_.all()) {
    const bool large = may_call_driver && replica->live().size() > ReplicaSet::kSmall;
    const std::optional<Entry> entry = large ? find(replica->id()) : std::nullopt;
    report(*replica, entry ? entry->managed_in.get() : nullptr);
  }
}

void Replicas::report(Replica& replica, const Context* managed_in) {
  constexpr size_t kPiecesAtOnce = ManagedReader::kMostBytes / Replica::kPieceBytes;
  for (size_t first = 0; first < replica.pieces(); first += kPiecesAtOnce) {
    std::unique_lock reading(reader_.mutex, std::defer_lock);
    const std::byte* snapshot = nullptr;
    uint64_t revision = 0;
    if (managed_in != nullptr) {
      reading.lock();
      std::unique_lock lock(replica.mutex);
      if (replica.closed()) return;
      revision = replica.revision();
      lock.unlock();
      // The last word may reach past the allocation, which a copy may not.
      const MutableBytes words = replica.words_of(first, kPiecesAtOnce);
      const size_t left = replica.live().data() + replica.live().size() - words.data();
      if (words.data() >= replica.live().data()) {
        snapshot = reader_.read(*managed_in, words.first(std::min(words.size(), left)));
      }
    }
    for (size_t piece = first; piece < std::min(first + kPiecesAtOnce, replica.pieces()); ++piece) {
      std::unique_lock lock(replica.mutex);
      const bool fresh = snapshot != nullptr && replica.revision() == revision;
      if (report_piece(replica, piece, fresh ? snapshot + (piece - first) * Replica::kPieceBytes : nullptr)) ++revision;
      lock.unlock();
      if (unflushed_ < kMostUnflushed) continue;
      unflushed_ = 0;
      outbox_.flush();
    }
  }
}

// With the replica's lock held.
bool Replicas::report_piece(Replica& replica, size_t piece, const std::byte* snapshot) {
  thread_local Difference difference;
  if (!replica.take_changes(piece, difference, snapshot)) return false;
  Buffer encoded;
  difference.encode(encoded);
  post_downloads_();
  outbox_.post(ReplicaChanges{}, encoded.bytes());
  unflushed_ += encoded.size();
  return true;
}

Poller::Step Replicas::watch() {
  const bool work = working();
  bool changed = false;
  if (work) {
    for (const auto& [replica, piece] : set_.next_watched()) {
      std::unique_lock lock(replica->mutex);
      if (!report_piece(*replica, piece, nullptr) || replica->live().size() > ReplicaSet::kSmall) continue;
      lock.unlock();
      // Managed memory is never looked at more often, since each look makes the kernel fault a page back.
      const std::optional<Entry> entry = find(replica->id());
      changed |= entry && !entry->managed_in;
    }
  }
  if (unflushed_.exchange(0) != 0) outbox_.flush();
  return changed ? Poller::Step::kWorked : work ? Poller::Step::kWaiting : Poller::Step::kIdle;
}

}  // namespace fargpu::worker
