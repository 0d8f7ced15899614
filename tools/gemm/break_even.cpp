#include "tools/gemm/break_even.h"

namespace fargpu::tools::bandwidth {

std::optional<uint64_t> break_even(std::span<const Product> products, bool is_double, double Product::* gpu) {
  std::optional<uint64_t> side;
  for (const Product& product : products) {
    if (product.is_double != is_double) continue;
    side = product.*gpu < product.cpu ? std::optional(side.value_or(product.side)) : std::nullopt;
  }
  return side;
}

}  // namespace fargpu::tools::bandwidth
