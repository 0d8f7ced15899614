// The worker's replicas of mapped and managed memory: see protocol/replica_calls.h.
//
// Lock order: ManagedReader, then a Replica, then CopyPipeline or Outbox. `mutex_` is never held across a driver call
// or a send, since the control channel takes it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/poller.h"
#include "protocol/replica.h"
#include "protocol/replica_calls.h"
#include "server/worker/managed_reader.h"
#include "server/worker/outbox.h"
#include "server/worker/replica_pages.h"

namespace fargpu::worker {

class Replicas {
 public:
  // Of a module or a library, as the driver gave it. Only such memory can be adopted.
  struct Variable {
    size_t size = 0;
    protocol::HandleId code = 0;
    protocol::HandleId context = 0;  // It ends with either.
  };

  // `post_downloads` posts the downloads that have ended, so that a flag does not overtake the copy before it.
  Replicas(const Driver& driver, Outbox& outbox, std::function<void()> post_downloads);

  // From the control channel. False if the message is not about replicas.
  bool on_control(protocol::Frame& frame);

  // From the call channel. `context` is current.
  void await_round(uint64_t round, const Context* context);
  CUresult allocate_managed(const protocol::AllocateManaged& message, const std::shared_ptr<Context>& context,
                            CUdeviceptr& address);
  CUresult adopt_managed(const protocol::AdoptManaged& message, const std::shared_ptr<Context>& context);
  CUresult close(const protocol::CloseReplica& message);
  // A second view of the client's shared memory, for as long as the result lives. Null if the address is taken.
  std::shared_ptr<std::byte> alias(uint64_t address, MutableBytes shared);
  void note_variable(CUdeviceptr address, const Variable& variable);
  // Before this module, library or context ends.
  void end_variables(protocol::HandleId owner);
  // Whether a replica of managed memory starts here.
  bool has_managed(CUdeviceptr address);
  // Before a context is destroyed.
  void leave(const Context& context);

  // Posts all that the GPU has changed. A host function may not call the driver.
  void report_changes(bool may_call_driver) {
    if (working()) report_all(may_call_driver);
  }

 private:
  struct Entry {
    MutableBytes bytes;
    std::shared_ptr<Context> managed_in;  // Null for pinned memory.
    bool allocated = false;               // Not a variable.
    bool read_only = false;
    protocol::HandleId pinned_in = 0;
  };

  bool working() const { return finished_ < awaited_; }
  void open(const protocol::OpenReplica& message);
  void apply(protocol::Decoder differences);
  void add_managed(uint64_t id, const Entry& entry);
  void pin(uint64_t id, const Context& context);
  std::optional<Entry> find(uint64_t id);
  std::optional<Entry> take(uint64_t id);
  void refuse(uint64_t id, const std::string& reason);

  void report_all(bool may_call_driver);
  void report(protocol::Replica& replica, const Context* managed_in);
  bool report_piece(protocol::Replica& replica, size_t piece, const std::byte* snapshot);
  Poller::Step watch();

  const Driver& driver_;
  Outbox& outbox_;
  const std::function<void()> post_downloads_;
  protocol::ReplicaSet set_;
  ManagedReader reader_;
  std::atomic<uint64_t> awaited_{0};
  std::atomic<uint64_t> finished_{0};
  std::atomic<size_t> unflushed_{0};

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable round_ended_;
  uint64_t round_ = 0;
  std::map<uint64_t, Entry> entries_;
  std::map<CUdeviceptr, uint64_t> managed_;  // The entries of managed memory, by address.
  std::map<CUdeviceptr, Variable> variables_;
  std::vector<uint64_t> unpinned_;
  ReplicaPages pages_;
  std::optional<Poller> watcher_;  // From the first round on.
};

}  // namespace fargpu::worker
