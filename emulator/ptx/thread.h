// The state of a running grid. All of it belongs to one host thread.
#pragma once

#include <array>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "emulator/ptx/code.h"

namespace fargpu::emulator::ptx {

inline constexpr uint32_t kWarpSize = 32;

using Lanes = uint32_t;  // One bit for each lane of a warp.

template <class F>
void for_each_lane(Lanes lanes, F visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<uint32_t>(std::countr_zero(lanes)));
}

// A live lane that is in none of these sets is running, or held at a barrier.
struct Warp {
  Lanes live = 0;
  Lanes ready = 0;
  Lanes parked = 0;      // Ready again on the warp's next turn.
  Lanes gathering = 0;   // Waiting for the other lanes of a collective.
  Lanes converging = 0;  // Waiting in activemask.
  int turns_converging = 0;
  std::array<Thread*, kWarpSize> threads{};  // Null until the lane first runs.
};

struct Barrier {
  uint32_t arrived_warps = 0;
  uint32_t expected_warps = 0;  // 0 for all that are live.
  uint32_t held_warps = 0;      // A bit for each.
  uint32_t votes = 0;
  uint32_t voters = 0;
};

struct Cluster;

struct Block {
  Dim3 index{};
  Cluster* cluster = nullptr;
  std::vector<Warp> warps;
  uint32_t live_warps = 0;
  std::array<Barrier, 16> barriers{};
  std::vector<std::byte> shared;
};

// Blocks that are resident together. A launch without clusters has one for each block.
struct Cluster {
  std::vector<Block> blocks;
  uint32_t arrived = 0;  // Threads at the barrier,
  uint64_t phase = 0;    // and how often it has opened.
};

// A launch that a kernel has made.
struct ChildGrid {
  Launch launch;
  std::vector<std::byte> parameters;
  bool tail = false;
};

struct Grid {
  // The latest answers of Machine::range_at.
  struct RangeCache {
    std::array<MutableBytes, 8> ranges{};
    size_t next = 0;
  };

  const Module& module;
  const Entry& entry;
  const Launch& launch;
  Machine& machine;
  Bytes parameters;                    // Aligned for any scalar.
  std::array<RangeCache, 2> caches{};  // For reading, and for writing.
  // Where cooperative groups keep their grid barrier; they find it through %envreg1 and %envreg2.
  std::array<uint64_t, 2> workspace{};
  bool polled = false;                    // A thread has done what a waiting loop does.
  std::map<uint64_t, Launch> configured;  // Launches whose parameters are being written, by their buffer.
  std::vector<ChildGrid> children;
};

// Finishes an instruction that the lanes in `members` have all reached, and makes them ready or holds them.
using Collective = void (*)(Block& block, Warp& warp, Lanes members);

struct Frame {
  const Function* function = nullptr;
  const Instruction* call = nullptr;  // In the caller.
  size_t first_register = 0;
  size_t local_base = 0;
};

// Thrown to end the run.
struct Fault {
  Outcome outcome;
};

struct Thread {
  uint64_t* r = nullptr;  // The innermost call's slots.
  const Instruction* pc = nullptr;
  int budget = 0;  // Branches and calls left in this time slice.
  bool carry = false;
  uint32_t index = 0;  // Within the block.
  Grid* grid = nullptr;
  Block* block = nullptr;
  Warp* warp = nullptr;
  std::vector<uint64_t> registers;
  std::vector<std::byte> local;
  std::vector<Frame> frames;
  Collective collective = nullptr;
  Lanes partners = 0;
  uint64_t wake_time = 0;
  uint64_t cluster_phase = 0;  // When it last arrived.

  uint32_t lane() const { return index % kWarpSize; }
  Lanes lane_bit() const { return Lanes{1} << lane(); }
  Dim3 position() const;

  // Hands the thread back to the scheduler, in one of its warp's sets.
  const Instruction* suspend(Lanes& set, const Instruction* next) {
    set |= lane_bit();
    pc = next;
    return nullptr;
  }
  const Instruction* jump(const Instruction* target) { return --budget > 0 ? target : suspend(warp->parked, target); }

  void enter(const Function& function, const Instruction* call);
  // The host address of `size` bytes, a power of two that is also the alignment they need.
  std::byte* locate(Space space, uint64_t address, size_t size, bool writing);
  [[noreturn]] void fail(Ending ending, const std::string& what) const;
};

// Completes the collectives and barriers that waited only for lanes that have just exited.
void release_after_exit(Block& block, Warp& warp);
// Lets the earliest group of converging lanes go on.
void release_converging(Warp& warp);
// Runs a function that the device runtime provides.
uint64_t call_extern(Thread& t, const std::string& name, std::span<const uint64_t> arguments);
// The same for launches and graphs. Empty if there is no such function.
std::optional<uint64_t> call_device_runtime(Thread& t, std::string_view name, std::span<const uint64_t> arguments);
// The host address for a shared address that `mapa` has made, or null.
std::byte* locate_in_cluster(Thread& t, uint32_t address, size_t size);
// Returns the number of arguments used.
int device_printf(Thread& t, uint64_t format, uint64_t arguments);
std::string read_string(Thread& t, uint64_t address, size_t limit = SIZE_MAX);
uint64_t nanoseconds_now();

}  // namespace fargpu::emulator::ptx
