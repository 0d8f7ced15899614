#pragma once

#include <optional>
#include <span>

#include "tools/bandwidth/records.h"

namespace fargpu::tools::bandwidth {

// The smallest side from which `gpu` beats the CPU at every larger side too. `products` go up in size.
std::optional<uint64_t> break_even(std::span<const Product> products, bool is_double, double Product::* gpu);

}  // namespace fargpu::tools::bandwidth
