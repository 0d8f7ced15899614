#include "client_lib/mirror.h"

#include <utility>

#include "client_lib/call.h"

namespace fargpu::client {
namespace {

using namespace protocol;

// Other control messages get their turn between two of these.
constexpr size_t kChangesInMessage = 256 * kKiB;

bool is_at_rest(const Stream& stream) {
  const Ticket last = stream.timeline.last;
  const StreamRef& legacy = stream.context->legacy_stream;
  return stream.context->error != CUDA_SUCCESS || stream.has_completed(last) ||
         (stream.blocking() && legacy && legacy->has_completed(last));
}

}  // namespace

Mirror* Mirror::of(const Session& session) {
  if (!any_.load(std::memory_order_acquire)) return nullptr;
  for (const std::atomic<Mirror*>& entry : mirrors_) {
    if (Mirror* mirror = entry; mirror != nullptr && &mirror->session_ == &session) return mirror;
  }
  return nullptr;
}

void Mirror::start(Server& server, Inspector inspector) {
  mirrors_[server.number] = new Mirror(server, std::move(inspector));
  any_ = true;
}

Mirror::Mirror(Server& server, Inspector inspector)
    : client_(Client::instance()),
      session_(*server.session),
      inspector_(std::move(inspector)),
      watcher_("fargpu-flags", kFlagPace, [this] { return watch(); }) {}

void Mirror::open(const ReplicaRef& replica, const OpenReplica& message) { opening_.push_back({replica, message}); }

uint64_t Mirror::remove(uint64_t id) {
  std::erase_if(opening_, [&](const Opening& opening) { return opening.message.replica == id; });
  replicas_.remove(id);
  const auto opened = opened_in_.extract(id);
  return opened.empty() ? 0 : opened.mapped();
}

void Mirror::note_work(Stream& stream) {
  if (empty()) return;
  if (!working_.contains(&stream)) working_[&stream] = stream.shared_from_this();
  request_round(*stream.context);
}

// One round serves all the work that is queued before its scan begins, so a burst of launches pays for few.
uint64_t Mirror::request_round(Context& context) {
  if (!due_.exchange(true)) {
    const AwaitRound message{++requested_};
    session_.queue({Thread::current().id, context.handle, false}, AwaitRound::kId, bytes_of(message), {});
    watcher_.wake();
  }
  return requested_;
}

void Mirror::send_requested_round() {
  // A round that another thread has begun is ended by that thread, whatever this batch waits for.
  if (due_) send_round();
}

void Mirror::send_round() {
  const std::lock_guard sending(sending_);
  std::unique_lock lock(client_.mutex);
  due_ = false;
  // An opening must name a round that has not ended yet.
  if (told_.round == requested_) ++requested_;
  const uint64_t round = requested_;
  lock.unlock();

  // A block's contents may hold the addresses of more blocks.
  for (std::vector<ReplicaRef> unscanned = replicas_.all();;) {
    for (const ReplicaRef& replica : unscanned) {
      for (size_t piece = 0; piece < replica->pieces(); ++piece) take_changes(*replica, piece);
    }
    unscanned.clear();
    lock.lock();
    const std::vector<Opening> opening = std::exchange(opening_, {});
    for (const auto& [replica, message] : opening) {
      replicas_.add(replica);
      opened_in_[replica->id()] = round;
      unscanned.push_back(replica);
    }
    lock.unlock();
    if (opening.empty()) break;
    for (const auto& [replica, message] : opening) session_.tell(message);
  }
  send_changes();
  told_.round = round;
  session_.tell(told_);
}

bool Mirror::take_changes(Replica& replica, size_t piece) {
  std::unique_lock lock(replica.mutex);
  if (!replica.take_changes(piece, difference_)) return false;
  lock.unlock();
  inspector_(difference_);
  if (changes_.size() == 0) changes_.put(ReplicaChanges{});
  difference_.encode(changes_);
  if (changes_.size() >= kChangesInMessage) send_changes();
  return true;
}

void Mirror::send_changes() {
  if (changes_.size() == 0) return;
  bytes_sent_ += changes_.size();
  session_.tell(ReplicaChanges::kId, changes_.bytes());
  changes_.clear();
}

Poller::Step Mirror::watch() {
  const std::lock_guard sending(sending_);
  std::unique_lock lock(client_.mutex);
  std::erase_if(working_, [](const auto& entry) { return is_at_rest(*entry.second); });
  const bool due = due_;
  const bool at_rest = working_.empty() || session_.lost();
  lock.unlock();
  if (at_rest) {
    if (due) return session_.lost() ? Poller::Step::kIdle : Poller::Step::kWaiting;
    if (std::exchange(told_.finished, told_.round) != told_.round) session_.tell(told_);
    return Poller::Step::kIdle;
  }
  bool changed = false;
  for (const auto& [replica, piece] : replicas_.next_watched()) {
    changed |= take_changes(*replica, piece) && replica->live().size() <= ReplicaSet::kSmall;
  }
  send_changes();
  return changed ? Poller::Step::kWorked : Poller::Step::kWaiting;
}

bool Mirror::on_notice(Frame& notice) {
  Decoder& payload = notice.payload;
  if (notice.id == ChangesApplied::kId) {
    const auto applied = payload.get<ChangesApplied>();
    if (const ReplicaRef replica = replicas_.find(applied.replica)) {
      const std::lock_guard lock(replica->mutex);
      replica->acknowledge(applied.piece);
    }
    return true;
  }
  if (notice.id != ReplicaChanges::kId) return false;
  bytes_received_ += payload.rest().size();
  payload.get<ReplicaChanges>();
  for (Difference difference; !payload.empty();) {
    difference.decode(payload);
    if (const ReplicaRef replica = replicas_.find(difference.replica)) {
      const std::lock_guard lock(replica->mutex);
      replica->apply(difference);
    }
  }
  return true;
}

}  // namespace fargpu::client
