// What arrays share with textures and copies.
#pragma once

#include "interceptors/runtime/status.h"

namespace fargpu::runtime {

Status to_driver(const cudaChannelFormatDesc* channels, CUarray_format* format, unsigned* count);
cudaChannelFormatDesc to_runtime(CUarray_format format, unsigned count);
Status shape_of(cudaArray_const_t array, CUDA_ARRAY3D_DESCRIPTOR* shape);

}  // namespace fargpu::runtime
