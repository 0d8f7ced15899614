#pragma once

#include "client_lib/copy.h"

namespace fargpu::client::intercept {

// Checks the program's description of a copy. An array becomes a place on the device.
CUresult box_of(Call& call, const CUDA_MEMCPY3D* parameters, Copy& request);

}  // namespace fargpu::client::intercept
