// The checks and conversions that copies share with a graph's copy nodes.
#pragma once

#include "interceptors/runtime/status.h"

namespace fargpu::runtime {

struct LinearCopy {
  void* target = nullptr;
  const void* source = nullptr;
  size_t size = 0;
  cudaMemcpyKind kind = cudaMemcpyDefault;
};

// Both fill in the end of `copy` that lies `offset` bytes into a __device__ variable.
Status aim_at_symbol(const void* symbol, size_t offset, LinearCopy* copy);
Status draw_from_symbol(const void* symbol, size_t offset, LinearCopy* copy);

cudaMemcpy3DParms as_box(const LinearCopy& copy);
Status to_driver(const cudaMemcpy3DParms* box, CUDA_MEMCPY3D* copy);
// For a box whose width and positions are in bytes even if it has an array.
Status bytes_to_driver(const cudaMemcpy3DParms& box, CUDA_MEMCPY3D* copy);
cudaMemcpy3DParms to_runtime(const CUDA_MEMCPY3D& copy);

}  // namespace fargpu::runtime
