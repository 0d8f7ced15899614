// One worker's end of a path, which carries copies from a context of one server to a context of another.
//
// Both ends have the same lanes, and cut a copy into the same pieces. As in the copy pipeline, all of a copy's driver
// calls are queued at once, and the threads that move bytes and markers never call the driver.
//
//   source's stream                                target's stream
//                                                  waits until the lane is empty, and says that it has come
//   waits until the target has come
//   for each piece: waits for its slot, fills it   for each piece: waits until it has landed, empties its slot
//   waits until the target has emptied the last
//
// So a copy starts when both streams are there, and neither goes on before it is over.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "protocol/peer_calls.h"
#include "server/worker/worker.h"

namespace fargpu::worker {

class PathEnd final : private transport::Listener {
 public:
  // Made and destroyed by an executor, with the context current. Throws Error.
  PathEnd(Worker& worker, std::shared_ptr<Context> context, const protocol::PathPlan& plan,
          std::unique_ptr<transport::Link> link);
  PathEnd(const PathEnd&) = delete;
  PathEnd& operator=(const PathEnd&) = delete;
  ~PathEnd() override;

  // For the executor that is reading calls. Throws ProtocolError.
  CUresult queue(const CopyPipeline::Site& site, const protocol::PathCopy& message);

  // For any thread. Cuts short the copies that are in it, and lets their streams go on.
  void end();
  // Whether it has ended, and no stream still uses its memory.
  bool spent();
  bool busy();
  const std::shared_ptr<Context>& context() const { return context_; }

 private:
  struct Transfer {
    protocol::Passage passage;
    HandleId asker = 0;
    uint64_t written = 0;
  };

  // How far the target's stream is, as it tells the source.
  struct Credit {
    uint64_t lane = 0;
    uint64_t reached = 0;
    uint64_t emptied = 0;
  };

  struct Ring {
    protocol::Lane lane;
    // `reached` is the end of the copy that the target's stream has come to, or that the source's has left.
    LaneMarkers* own = nullptr;
    LaneMarkers* target = nullptr;  // At the source: the last credit, where its stream can wait for it.
    Credit credit;
    uint64_t next = 0;
    uint64_t gpu = 0;
    protocol::Frontier network;
    std::deque<Transfer> transfers;
    std::map<uint64_t, uint64_t> in_flight;
  };

  CUresult queue_half(Ring& ring, const protocol::Passage& passage, const protocol::DeviceSide& device,
                      CUstream stream);
  CUresult queue_piece(Ring& ring, const protocol::Piece& piece, const protocol::DeviceSide& device, CUstream stream);

  Poller::Step poll();
  bool send_pieces(Ring& ring);
  static bool note_credit(Ring& ring);
  void tell_peer(Bytes message);
  void read_peer();
  static void move_network(Ring& ring, uint64_t start, uint64_t end);

  void on_sent(uint64_t tag) override;
  void on_landed(uint64_t tag, size_t size) override;
  void on_failed(const std::string& reason) override;

  Worker& worker_;
  const std::shared_ptr<Context> context_;
  const uint64_t id_;
  const bool source_;
  const std::unique_ptr<transport::Link> link_;
  Staging staging_;

  std::mutex poll_mutex_;  // Keeps credits in order. Taken first.
  std::mutex mutex_;       // Guards the rest. Never held across a driver call or a wait for the peer.
  std::vector<Ring> rings_;
  transport::RegionKey target_key_;
  bool ended_ = false;
  bool peer_erred_ = false;

  std::once_flag closed_;
  std::thread reader_;
  std::unique_ptr<Poller> pump_;
};

}  // namespace fargpu::worker
