#pragma once

// Adds the values of a whole warp to `total`, with one atomic operation. Blocks have one dimension.
__device__ inline void add_warp_sum(double* total, double value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}
