// Turns GCC's coverage callback into counters that libFuzzer reads, which refuses that callback itself.
#include "tests/fuzz/coverage.h"

#include <sys/mman.h>

#include <cstdint>

namespace {

constexpr unsigned kCounterBits = 17;

// NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array's functions may be instrumented, and so call back here.
[[gnu::section("__libfuzzer_extra_counters"), gnu::used, gnu::aligned(4096)]] uint8_t counters[1U << kCounterBits];

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the compiler's and the linker's names.
extern "C" {

// A block's place is taken from the counters', so that it is the same wherever the program is loaded.
[[gnu::no_sanitize("address", "undefined")]] void __wrap___sanitizer_cov_trace_pc() {
  const auto place = reinterpret_cast<uintptr_t>(__builtin_return_address(0)) - reinterpret_cast<uintptr_t>(counters);
  uint8_t& counter = counters[place * 0x9e3779b97f4a7c15 >> (64 - kCounterBits)];
  if (counter != UINT8_MAX) ++counter;
}

// Neither libFuzzer nor the sanitizer has these two.
void __sanitizer_cov_trace_cmpf(float /*left*/, float /*right*/) {}
void __sanitizer_cov_trace_cmpd(double /*left*/, double /*right*/) {}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

bool fargpu::fuzz::share_coverage_with_children() {
  return ::mmap(counters, sizeof counters, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED;
}
