// The processes of a run. MPI sits behind this interface, in a module of its own, so that a benchmark starts on a node
// that has no MPI.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

// This base is a run of one process.
class Ranks {
 public:
  virtual ~Ranks() = default;

  // From here on, only the ranks that pass true take part in sum() and barrier(). Rank 0 must be one of them.
  virtual void keep(bool /*working*/) {}
  virtual void barrier() {}
  // In place, over the ranks.
  virtual void sum(double* /*values*/, int /*count*/) {}

  // Messages between two ranks match in the order of these calls. Neither waits.
  virtual void send(int /*to*/, const void* /*data*/, size_t /*bytes*/) {}
  virtual void receive(int /*from*/, void* /*data*/, size_t /*bytes*/) {}
  // Waits for the oldest receive that has not been waited for.
  virtual void finish_receive() {}
  virtual void finish_sends() {}

  // Waits for all ranks. A rank that fails exits without it, and the launcher then ends the others.
  virtual void leave() {}

  int rank = 0;
  std::vector<int> leaders{0};  // For each rank, the first rank of its node.
};

// Slabs whose ranks see the same GPUs take them in turn, whichever nodes those ranks are on. `views` has, for each
// slab, a number that stands for what its rank sees.
inline int device_in_turn(const std::vector<double>& views, int slab, int devices) {
  return static_cast<int>(std::count(views.begin(), views.begin() + slab, views[slab])) % devices;
}

// The module's entry.
extern "C" __attribute__((visibility("default"))) Ranks* join_mpi_ranks();
