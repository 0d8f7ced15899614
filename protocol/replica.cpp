#include "protocol/replica.h"

#include <algorithm>
#include <array>
#include <new>

namespace fargpu::protocol {
namespace {

using LiveWord [[gnu::may_alias]] = uint64_t;

constexpr size_t kWordBytes = sizeof(uint64_t);
// Words that are compared at once.
constexpr size_t kGroupWords = 64;
// What a background step reads: some 20 us of a core, which bounds its share of the time between steps.
constexpr size_t kSmallBudget = 192 * kKiB;
constexpr size_t kLargeBudget = 64 * kKiB;
// What a visit costs beside its bytes.
constexpr size_t kVisitCost = 512;

constexpr auto kBitsOfMask = [] {
  std::array<uint64_t, 256> bits{};
  for (size_t mask = 0; mask < bits.size(); ++mask) {
    for (size_t byte = 0; byte < kWordBytes; ++byte) bits[mask] |= (mask >> byte & 1) * 0xff << 8 * byte;
  }
  return bits;
}();

uint8_t nonzero_bytes(uint64_t word) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  // The product gathers each byte's top bit into the top byte.
  return static_cast<uint8_t>(((((word & kLowBits) + kLowBits) | word) & ~kLowBits) * 0x0002040810204081 >> 56);
}

// These three race with the program and the GPU by design, and a word at either end may reach past its allocation.

[[gnu::no_sanitize("address", "thread")]] bool same_group(const LiveWord* live, const uint64_t* base) {
  uint64_t differing = 0;
  for (size_t i = 0; i < kGroupWords; ++i) differing |= live[i] ^ base[i];
  return differing == 0;
}

[[gnu::no_sanitize("address", "thread")]] uint64_t load_live(const LiveWord* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

// A locked exchange holds the cache line, so it cannot undo a device's write to the word's other bytes.
[[gnu::no_sanitize("address", "thread")]] void store_live(LiveWord* word, uint64_t value, uint64_t bits) {
  if (bits == UINT64_MAX) return __atomic_store_n(word, value, __ATOMIC_RELEASE);
  uint64_t old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(word, &old, (old & ~bits) | (value & bits), true, __ATOMIC_RELEASE,
                                      __ATOMIC_RELAXED)) {
  }
}

}  // namespace

void Difference::decode(Decoder& input) {
  replica = input.get<uint64_t>();
  first = input.get<uint64_t>();
  const auto count = input.get<uint32_t>();
  if (first % kPieceWords + count > kPieceWords) throw ProtocolError("a difference leaves its piece");
  const auto* start = reinterpret_cast<const uint8_t*>(input.take(count).data());
  masks.assign(start, start + count);
  const std::byte* next = input.take((count - std::ranges::count(masks, 0)) * kWordBytes).data();
  words.assign(count, 0);
  for (size_t i = 0; i < count; ++i) {
    if (masks[i] == 0) continue;
    std::memcpy(&words[i], next, kWordBytes);
    next += kWordBytes;
  }
}

void Difference::encode(Buffer& output) const {
  output.put(replica);
  output.put(first);
  output.put_sized(std::as_bytes(std::span(masks)));
  std::byte* next = output.extend((masks.size() - std::ranges::count(masks, 0)) * kWordBytes);
  for (size_t i = 0; i < masks.size(); ++i) {
    if (masks[i] == 0) continue;
    std::memcpy(next, &words[i], kWordBytes);
    next += kWordBytes;
  }
}

// calloc leaves large bases to the system's zero page until they change.
Replica::Replica(uint64_t id, MutableBytes live, Role role, Access access)
    : id_(id),
      live_(live),
      role_(role),
      access_(access),
      skew_(address_of(live.data()) % kWordBytes),
      words_(round_up(skew_ + live.size(), kWordBytes) / kWordBytes),
      base_(static_cast<uint64_t*>(std::calloc(words_, kWordBytes))) {
  if (!base_) throw std::bad_alloc();
}

MutableBytes Replica::words_of(size_t piece, size_t count) const {
  const size_t offset = piece * kPieceBytes;
  return {pointer_to(address_of(live_.data()) - skew_ + offset),
          std::min(count * kPieceBytes, words_ * kWordBytes - offset)};
}

uint8_t Replica::bytes_inside(size_t word) const {
  unsigned mask = word == 0 ? 0xffU << skew_ : 0xffU;
  if (word + 1 == words_) mask &= 0xffU >> (words_ * kWordBytes - skew_ - live_.size());
  return static_cast<uint8_t>(mask);
}

bool Replica::take_changes(size_t piece, Difference& found, const std::byte* snapshot) {
  if (closed_ || access_ == Access::kOnlyWrites) return false;
  const MutableBytes bytes = words_of(piece, 1);
  const auto* live = reinterpret_cast<const LiveWord*>(snapshot != nullptr ? snapshot : bytes.data());
  const size_t start = piece * Difference::kPieceWords;
  const size_t count = bytes.size() / kWordBytes;
  uint64_t* base = &base_[start];
  found.masks.clear();
  found.words.clear();
  size_t used = 0;
  for (size_t group = 0; group < count; group += kGroupWords) {
    if (group + kGroupWords <= count && same_group(live + group, base + group)) continue;
    for (size_t i = group; i < std::min(count, group + kGroupWords); ++i) {
      const uint64_t word = load_live(live + i);
      const uint8_t mask = nonzero_bytes(word ^ base[i]) & bytes_inside(start + i);
      if (mask == 0) continue;
      if (used == 0) {
        found.first = start + i;
        found.masks.resize(count - i);
        found.words.resize(count - i);
      }
      base[i] ^= (word ^ base[i]) & kBitsOfMask[mask];
      used = start + i - found.first + 1;
      found.masks[used - 1] = mask;
      found.words[used - 1] = base[i];
    }
  }
  if (used == 0) return false;
  ++revision_;
  found.replica = id_;
  found.masks.resize(used);
  found.words.resize(used);
  if (role_ == Role::kLeader) unanswered_[piece].push_back({found.first, found.masks});
  return true;
}

void Replica::apply(const Difference& difference) {
  const size_t count = difference.masks.size();
  if (difference.first >= words_ || count > words_ - difference.first) {
    throw ProtocolError("a difference leaves its replica");
  }
  if (closed_ || access_ == Access::kOnlyReads) return;
  ++revision_;
  auto* live = reinterpret_cast<LiveWord*>(words_of(0, 1).data());
  const auto crossing = unanswered_.find(difference.piece());
  for (size_t i = 0; i < count; ++i) {
    const size_t word = difference.first + i;
    unsigned mask = difference.masks[i] & bytes_inside(word);
    if (crossing != unanswered_.end()) {
      for (const auto& [first, masks] : crossing->second) {
        if (word - first < masks.size()) mask &= ~unsigned{masks[word - first]};
      }
    }
    if (mask == 0) continue;
    base_[word] ^= (difference.words[i] ^ base_[word]) & kBitsOfMask[mask];
    store_live(live + word, difference.words[i], kBitsOfMask[mask]);
  }
}

void Replica::acknowledge(size_t piece) {
  const auto found = unanswered_.find(piece);
  if (found == unanswered_.end()) throw ProtocolError("a difference was answered twice");
  found->second.pop_front();
  if (found->second.empty()) unanswered_.erase(found);
}

void Replica::close() {
  const std::lock_guard lock(mutex);
  closed_ = true;
}

void ReplicaSet::add(const ReplicaRef& replica, bool watched) {
  const std::lock_guard lock(mutex_);
  if (!all_.emplace(replica->id(), replica).second) throw ProtocolError("two replicas have one number");
  if (watched) (replica->live().size() <= kSmall ? small_ : large_).members[replica->id()] = replica;
}

void ReplicaSet::remove(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto removed = all_.extract(id);
  small_.members.erase(id);
  large_.members.erase(id);
  lock.unlock();
  if (!removed.empty()) removed.mapped()->close();
}

ReplicaRef ReplicaSet::find(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = all_.find(id);
  return found == all_.end() ? nullptr : found->second;
}

std::vector<ReplicaRef> ReplicaSet::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<ReplicaRef> replicas;
  replicas.reserve(all_.size());
  for (const auto& [id, replica] : all_) replicas.push_back(replica);
  return replicas;
}

bool ReplicaSet::empty() const {
  const std::lock_guard lock(mutex_);
  return all_.empty();
}

std::vector<ReplicaSet::Piece> ReplicaSet::next_watched() {
  const std::lock_guard lock(mutex_);
  std::vector<Piece> pieces;
  small_.take(kSmallBudget, pieces);
  large_.take(kLargeBudget, pieces);
  return pieces;
}

void ReplicaSet::Rota::take(size_t budget, std::vector<Piece>& pieces) {
  const size_t before = pieces.size();
  for (size_t spent = 0; spent < budget && !members.empty();) {
    auto next = members.lower_bound(replica);
    if (next == members.end()) next = members.begin();
    if (next->first != replica) replica = next->first, piece = 0;
    if (pieces.size() > before && pieces[before].replica == next->second && pieces[before].number == piece) return;
    pieces.push_back({next->second, piece});
    spent += kVisitCost + next->second->words_of(piece, 1).size();
    if (++piece == next->second->pieces()) ++replica, piece = 0;
  }
}

}  // namespace fargpu::protocol
