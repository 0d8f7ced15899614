// Messages for memory that both the CPU and kernels touch. Each end holds a replica of it, which the client numbers.
//
// The client's changes travel on the control channel, in rounds. Work waits on the call channel for the round that
// holds what the CPU wrote before it. The worker's changes are notices, ahead of whatever reports work as complete.
#pragma once

#include "protocol/calls.h"

namespace fargpu::protocol {

// ---- The call channel ----

// Later calls run once the round has ended, and the GPU can reach the replicas that it opened.
struct AwaitRound {
  FARGPU_MESSAGE(AwaitRound);
  uint64_t round;
};

// Replies with the address of zeroed managed memory.
struct AllocateManaged {
  FARGPU_MESSAGE(AllocateManaged);
  uint64_t replica;
  uint64_t size;
  uint64_t flags;
};

// For a __managed__ variable. Its contents come as changes, before the reply. May be repeated.
struct AdoptManaged {
  FARGPU_MESSAGE(AdoptManaged);
  uint64_t replica;
  uint64_t address;
  uint64_t size;
};

// Also frees what AllocateManaged gave.
struct CloseReplica {
  FARGPU_MESSAGE(CloseReplica);
  uint64_t replica;
  uint64_t round;  // In which it was opened, or 0.
};

// As OpenBlock with `shared`, but at the client's own address if that is free. The reply's handle is where it went.
struct MapBlock {
  FARGPU_MESSAGE(MapBlock);
  WireKey region;
  uint64_t size;
  uint64_t address;
};

struct ManagedRange {
  uint64_t address;
  uint64_t size;
  int32_t location_type;
  int32_t location_id;
};

struct PrefetchManaged {
  FARGPU_MESSAGE(PrefetchManaged);
  ManagedRange range;
  HandleId stream;
};

struct AdviseManaged {
  FARGPU_MESSAGE(AdviseManaged);
  ManagedRange range;
  uint64_t advice;
};

// ---- The control channel ----

// Makes a replica in the worker's pinned memory. It starts as zeros, and ReplicaPlaced follows.
struct OpenReplica {
  FARGPU_MESSAGE(OpenReplica);
  uint64_t replica;
  uint64_t address;
  uint64_t size;
  uint32_t read_only;
  uint32_t movable;  // Another address will do if this one is taken.
};

struct EndRound {
  FARGPU_MESSAGE(EndRound);
  uint64_t round;
  uint64_t finished;  // All work behind this round, and earlier ones, is complete: nothing there changes any more.
};

// Followed by Differences. From the worker, it is a notice.
struct ReplicaChanges {
  FARGPU_MESSAGE(ReplicaChanges);
};

// ---- Notices ----

// The client's oldest unanswered Difference in this piece is in place.
struct ChangesApplied {
  FARGPU_MESSAGE(ChangesApplied);
  uint64_t replica;
  uint64_t piece;
};

// With an address of 0 there is no replica, and the reason follows.
struct ReplicaPlaced {
  FARGPU_MESSAGE(ReplicaPlaced);
  uint64_t replica;
  uint64_t address;
};

}  // namespace fargpu::protocol
