// Dynamic parallelism. It needs -rdc, and so is a program of its own.
#include "tests/cases/case.h"

namespace {

__global__ void add_children(int* sums, int node) { sums[node] += sums[2 * node] + sums[2 * node + 1]; }

// Each node of a binary tree gets the number of nodes in its subtree. A tail launch sees all that the children did.
__global__ void count_subtree(int* sums, int parent, int levels) {
  const int node = 2 * parent + blockIdx.z + (parent == 0 ? 1 : 0);
  sums[node] = 1;
  if (levels == 1) return;
  cudaStream_t stream = nullptr;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess) return;
  add_children<<<1, 1, 0, cudaStreamTailLaunch>>>(sums, node);
  count_subtree<<<dim3(1, 1, 2), 1, 0, stream>>>(sums, node, levels - 1);
  cudaStreamDestroy(stream);
}

}  // namespace

CASE(kernels_launch_kernels) {
  size_t pending = 0;
  OK(cudaDeviceSetLimit(cudaLimitDevRuntimePendingLaunchCount, 4096));
  OK(cudaDeviceGetLimit(&pending, cudaLimitDevRuntimePendingLaunchCount));
  CHECK(pending >= 4096);
  int* sums = on_device(16);
  count_subtree<<<1, 1>>>(sums, 0, 4);
  OK(cudaGetLastError());
  CHECK(read_back(sums, 9) == std::vector<int>({0, 15, 7, 7, 3, 3, 3, 3, 1}));
}
