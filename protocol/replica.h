// One end's copy of memory that both ends write, and the differences that keep two copies alike.
//
// Beside the live bytes, a replica keeps a base: what the other end is known to have. A difference holds exactly the
// bytes in which they differ, so each end may write next to the other's bytes, even within a word.
#pragma once

#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/poller.h"
#include "protocol/wire.h"

namespace fargpu::protocol {

// Each end looks for changed flags at this pace. The longest interval is how late one may leave.
inline constexpr Poller::Pace kFlagPace{std::chrono::microseconds(50), std::chrono::milliseconds(1)};

// The changes in one piece. Words are 8 bytes, aligned, and counted from the one that holds a replica's first byte.
// On the wire: the replica, `first` and the count, then the masks, then each word whose mask is not 0.
struct Difference {
  static constexpr size_t kPieceWords = 4096;

  // Throws ProtocolError.
  void decode(Decoder& input);
  void encode(Buffer& output) const;
  uint64_t piece() const { return first / kPieceWords; }

  uint64_t replica = 0;
  uint64_t first = 0;
  std::vector<uint8_t> masks;  // A bit for each byte that has changed.
  std::vector<uint64_t> words;
};

// Others may write the live bytes at any time. All else needs `mutex`.
class Replica {
 public:
  static constexpr size_t kPieceBytes = Difference::kPieceWords * sizeof(uint64_t);

  // Where two differences cross, the leader's bytes win at both ends.
  enum class Role : uint8_t { kLeader, kFollower };
  enum class Access : uint8_t { kReadWrite, kOnlyReads, kOnlyWrites };

  // The base starts as zeros. Throws std::bad_alloc.
  Replica(uint64_t id, MutableBytes live, Role role, Access access = Access::kReadWrite);

  uint64_t id() const { return id_; }
  MutableBytes live() const { return live_; }
  size_t pieces() const { return (words_ + Difference::kPieceWords - 1) / Difference::kPieceWords; }
  // The whole words of some pieces.
  MutableBytes words_of(size_t piece, size_t count) const;

  // Moves a piece's changes into the base and into `found`. False if there are none. `snapshot`, if given, is a copy
  // of words_of(piece) that is no older than the base.
  bool take_changes(size_t piece, Difference& found, const std::byte* snapshot = nullptr);
  // Stores each word at once, and no byte outside the masks. Throws ProtocolError.
  void apply(const Difference& difference);
  // How often the base has changed.
  uint64_t revision() const { return revision_; }
  // The follower has applied the leader's oldest difference in this piece.
  void acknowledge(size_t piece);
  // From now on it leaves the live bytes alone. Takes `mutex` itself.
  void close();
  bool closed() const { return closed_; }

  std::mutex mutex;

 private:
  struct Unanswered {
    uint64_t first;
    std::vector<uint8_t> masks;
  };
  struct Free {
    void operator()(uint64_t* words) const { std::free(words); }
  };

  uint8_t bytes_inside(size_t word) const;

  const uint64_t id_;
  const MutableBytes live_;
  const Role role_;
  const Access access_;
  const size_t skew_;  // Bytes of the first word that lie before it.
  const size_t words_;
  std::unique_ptr<uint64_t[], Free> base_;
  std::map<size_t, std::deque<Unanswered>> unanswered_;
  uint64_t revision_ = 0;
  bool closed_ = false;
};

using ReplicaRef = std::shared_ptr<Replica>;

// One end's replicas. Any thread may call it.
class ReplicaSet {
 public:
  // Up to this size, a replica is looked at whole in the background, and may hold flags that travel quickly.
  static constexpr size_t kSmall = 64 * kKiB;

  struct Piece {
    ReplicaRef replica;
    size_t number;
  };

  void add(const ReplicaRef& replica, bool watched = true);
  // Closes it too.
  void remove(uint64_t id);
  ReplicaRef find(uint64_t id) const;
  std::vector<ReplicaRef> all() const;
  bool empty() const;
  // A bounded share of the watched pieces. They take turns, those of small replicas apart from the rest.
  std::vector<Piece> next_watched();

 private:
  struct Rota {
    void take(size_t budget, std::vector<Piece>& pieces);

    std::map<uint64_t, ReplicaRef> members;
    uint64_t replica = 0;
    size_t piece = 0;
  };

  mutable std::mutex mutex_;
  std::map<uint64_t, ReplicaRef> all_;
  Rota small_;
  Rota large_;
};

}  // namespace fargpu::protocol
