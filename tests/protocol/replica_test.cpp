#include "protocol/replica.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <random>
#include <set>

#include "common/page_use.h"

namespace fargpu::protocol {
namespace {

constexpr std::byte kFenceByte{0xee};
constexpr size_t kMargin = 16;

// One end of a pair. What it sends waits in `outbox` until the test delivers it.
struct ReplicaEnd {
  struct Message {
    std::vector<std::byte> difference;  // Empty for an answer.
    size_t piece = 0;
  };

  ReplicaEnd(size_t skew, size_t size, Replica::Role role)
      : memory(size + 3 * kMargin, kFenceByte),
        live(std::span(memory).subspan(kMargin + skew, size)),
        replica(1, live, role),
        answers(role == Replica::Role::kFollower) {
    std::ranges::fill(live, std::byte{0});
  }

  // Returns how many bytes it found changed.
  size_t scan(size_t piece) {
    Difference difference;
    if (!replica.take_changes(piece, difference)) return 0;
    Buffer encoded;
    difference.encode(encoded);
    outbox.push_back({{encoded.bytes().begin(), encoded.bytes().end()}});
    size_t changed = 0;
    for (const uint8_t mask : difference.masks) changed += std::popcount(mask);
    return changed;
  }
  size_t scan_all() {
    size_t changed = 0;
    for (size_t piece = 0; piece < replica.pieces(); ++piece) changed += scan(piece);
    return changed;
  }
  void deliver_one(ReplicaEnd& to) {
    if (outbox.empty()) return;
    const Message message = std::move(outbox.front());
    outbox.pop_front();
    if (message.difference.empty()) return to.replica.acknowledge(message.piece);
    Decoder input(message.difference);
    Difference difference;
    difference.decode(input);
    EXPECT_TRUE(input.empty());
    to.replica.apply(difference);
    if (to.answers) to.outbox.push_back({{}, difference.piece()});
  }
  size_t untouched_margin() const {
    return std::count(memory.data(), const_cast<const std::byte*>(live.data()), kFenceByte) +
           std::count(const_cast<const std::byte*>(live.data()) + live.size(), memory.data() + memory.size(),
                      kFenceByte);
  }

  std::vector<std::byte> memory;
  MutableBytes live;
  Replica replica;
  bool answers;
  std::deque<Message> outbox;
};

void settle(ReplicaEnd& leader, ReplicaEnd& follower) {
  leader.scan_all();
  follower.scan_all();
  while (!leader.outbox.empty() || !follower.outbox.empty()) {
    leader.deliver_one(follower);
    follower.deliver_one(leader);
  }
}

// Both ends write, scan and deliver in a random order. A byte that one end alone wrote keeps its last value, a byte
// that both wrote ends the same at both, and nothing else changes.
TEST(Replicas, AgreeWithAModelAfterAnyInterleaving) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const size_t size = 1 + random() % (seed % 10 == 0 ? 2 * Replica::kPieceBytes + 99 : seed % 2 == 0 ? 24 : 1500);
    const size_t skew = random() % 8;
    ReplicaEnd leader(skew, size, Replica::Role::kLeader);
    ReplicaEnd follower(skew, size, Replica::Role::kFollower);
    std::vector<std::byte> model(size);
    for (int phase = 0; phase < 3; ++phase) {
      std::vector<unsigned> writers(size);
      for (int step = 0; step < 80; ++step) {
        const unsigned side = random() % 2;
        ReplicaEnd& end = side == 0 ? leader : follower;
        const size_t at = random() % size;
        const unsigned action = random() % 4;
        if (action == 0) end.scan(random() % end.replica.pieces());
        if (action == 1) end.deliver_one(side == 0 ? follower : leader);
        for (size_t i = at, last = std::min(size, at + 1 + random() % 12); action >= 2 && i < last; ++i) {
          end.live[i] = model[i] = static_cast<std::byte>(random() % 3);
          writers[i] |= 1U << side;
        }
      }
      settle(leader, follower);
      for (size_t i = 0; i < size; ++i) {
        if (writers[i] == 3) model[i] = leader.live[i];
      }
      ASSERT_TRUE(std::ranges::equal(leader.live, model));
      ASSERT_TRUE(std::ranges::equal(follower.live, model));
      ASSERT_EQ(leader.scan_all() + follower.scan_all(), 0U);
    }
    ASSERT_EQ(leader.untouched_margin() + follower.untouched_margin(), 6 * kMargin);
  }
}

TEST(Replicas, SendExactlyTheChangedBytes) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  ReplicaEnd end(3, 3 * Replica::kPieceBytes, Replica::Role::kLeader);
  std::set<size_t> changed{0, end.live.size() - 1};
  while (changed.size() < 500) changed.insert(random() % end.live.size());
  for (const size_t at : changed) end.live[at] = static_cast<std::byte>(1U << random() % 8);
  EXPECT_EQ(end.scan_all(), changed.size());
}

TEST(Replicas, RefuseADifferenceThatLeavesThem) {
  ReplicaEnd end(0, 16, Replica::Role::kFollower);
  EXPECT_THROW(end.replica.apply({1, 1, {0xff, 0xff}, {1, 1}}), ProtocolError);
  EXPECT_THROW(end.replica.apply({1, UINT64_MAX, {0xff}, {1}}), ProtocolError);
  EXPECT_THROW(end.replica.acknowledge(0), ProtocolError);
  Buffer encoded;
  Difference{1, Difference::kPieceWords - 1, {1, 1}, {1, 1}}.encode(encoded);
  Decoder input(encoded.bytes());
  EXPECT_THROW(Difference().decode(input), ProtocolError);
}

TEST(Replicas, AreWatchedInBoundedTurns) {
  std::vector<std::byte> large(kMiB);
  std::array<std::byte, 4> flag{};
  ReplicaSet set;
  set.add(std::make_shared<Replica>(1, large, Replica::Role::kLeader));
  set.add(std::make_shared<Replica>(2, flag, Replica::Role::kLeader));
  set.add(std::make_shared<Replica>(3, large, Replica::Role::kLeader), false);
  std::set<size_t> seen;
  for (int turn = 0; turn < 16; ++turn) {
    const auto pieces = set.next_watched();
    ASSERT_EQ(pieces.size(), 3U);
    EXPECT_EQ(pieces[0].replica->id(), 2U);
    for (const auto& [replica, piece] : std::span(pieces).subspan(1)) seen.insert(replica->id() * 100 + piece);
  }
  EXPECT_EQ(seen.size(), 32U);
  EXPECT_EQ(*seen.rbegin(), 131U);
}

TEST(PageUse, KeepsAPageUntilItsLastRangeGoes) {
  const auto range = [](uint64_t begin, uint64_t end) { return MutableBytes(pointer_to(begin), end - begin); };
  const auto is = [](MutableBytes pages, uint64_t begin, uint64_t end) {
    return address_of(pages.data()) == begin && pages.size() == end - begin;
  };
  PageUse use;
  EXPECT_TRUE(is(use.add(range(0x1010, 0x2010)), 0x1000, 0x3000));
  EXPECT_TRUE(is(use.add(range(0x2020, 0x3001)), 0x3000, 0x4000));
  EXPECT_TRUE(use.add(range(0x2010, 0x2020)).empty());
  EXPECT_TRUE(use.overlaps(range(0x3000, 0x5000)));
  EXPECT_TRUE(is(use.remove(range(0x1010, 0x2010)), 0x1000, 0x2000));
  EXPECT_TRUE(use.remove(range(0x2010, 0x2020)).empty());
  EXPECT_TRUE(is(use.remove(range(0x2020, 0x3001)), 0x2000, 0x4000));
}

}  // namespace
}  // namespace fargpu::protocol
