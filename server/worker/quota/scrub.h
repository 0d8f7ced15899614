// Zeroes new device memory before a client can read it. Memory that was cleared when freed would stay dirty after a
// kernel's fault, or a kill.
#pragma once

#include "server/worker/driver.h"

namespace fargpu::worker::quota {

// These wait for the zeros, and for no other work. The first two need a current context.
CUresult scrub_range(const Driver& driver, CUdeviceptr address, size_t size);
CUresult scrub_array(const Driver& driver, CUarray array);
CUresult scrub_physical(const Driver& driver, CUmemGenericAllocationHandle handle, size_t size, CUdevice device);

}  // namespace fargpu::worker::quota
