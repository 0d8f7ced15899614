// The client's replicas for one server, and the rounds that carry their changes: see protocol/replica_calls.h.
//
// Lock order: Session's sending lock, `sending_`, Client::mutex, a Replica.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "client_lib/client.h"
#include "protocol/replica.h"
#include "protocol/replica_calls.h"

namespace fargpu::client {

class Mirror {
 public:
  // Is shown each Difference before it leaves, without Client::mutex. It may open more replicas.
  using Inspector = std::function<void(const protocol::Difference&)>;

  // Until a program shares memory there is none, and these cost one load.
  static Mirror* of(const Server& server) { return mirrors_[server.number].load(std::memory_order_acquire); }
  static Mirror* of(const Session& session);

  // ---- With Client::mutex ----

  static void start(Server& server, Inspector inspector);

  // Has the worker open its replica in the next round. Until then, add() is not to be called for it.
  void open(const protocol::ReplicaRef& replica, const protocol::OpenReplica& message);
  // For memory that the worker already holds.
  void add(const protocol::ReplicaRef& replica) { replicas_.add(replica); }
  // Returns the round that CloseReplica must name.
  uint64_t remove(uint64_t id);
  bool empty() const { return replicas_.empty() && opening_.empty(); }

  // The stream has drawn a ticket for work that is about to be sent. It will see what the CPU has written so far.
  void note_work(Stream& stream);
  // The same for a call that draws no ticket. Returns the round.
  uint64_t request_round(Context& context);

  // ---- Without it ----

  // Before a batch of calls leaves.
  void send_requested_round();
  // Before a stream goes on from a host function.
  void send_round();
  // False if the notice is not a Difference or its answer. Throws ProtocolError.
  bool on_notice(protocol::Frame& notice);

  uint64_t bytes_sent() const { return bytes_sent_; }
  uint64_t bytes_received() const { return bytes_received_; }

 private:
  struct Opening {
    protocol::ReplicaRef replica;
    protocol::OpenReplica message;
  };

  Mirror(Server& server, Inspector inspector);

  bool take_changes(protocol::Replica& replica, size_t piece);
  void send_changes();
  Poller::Step watch();

  static inline std::array<std::atomic<Mirror*>, protocol::kMaxServers> mirrors_{};
  static inline std::atomic<bool> any_{false};

  Client& client_;
  Session& session_;
  const Inspector inspector_;
  protocol::ReplicaSet replicas_;
  std::atomic<uint64_t> bytes_sent_{0};
  std::atomic<uint64_t> bytes_received_{0};

  // Under Client::mutex.
  std::vector<Opening> opening_;
  std::unordered_map<uint64_t, uint64_t> opened_in_;
  std::unordered_map<Stream*, StreamRef> working_;
  uint64_t requested_ = 0;
  std::atomic<bool> due_{false};  // No scan has begun since the request.

  std::mutex sending_;  // Guards the next three.
  protocol::Difference difference_;
  protocol::Buffer changes_;
  protocol::EndRound told_{};

  Poller watcher_;
};

}  // namespace fargpu::client
