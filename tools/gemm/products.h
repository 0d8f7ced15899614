// The meter's part of `fargpu gemm`.
#pragma once

#include "tools/bandwidth/records.h"

namespace fargpu::tools::bandwidth {

// Needs a current context. Emits the setup, then each product. Throws Error.
void measure_products(const Plan& plan, Setup setup, void (*emit)(const Record&));

}  // namespace fargpu::tools::bandwidth
