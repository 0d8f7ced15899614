// The generator of the NAS Parallel Benchmarks: x <- 5^13 x mod 2^46.
#pragma once

#include <cstdint>

constexpr uint64_t kSeed = 314159265;
constexpr uint64_t kMultiplier = 1220703125;

__host__ __device__ inline uint64_t times(uint64_t a, uint64_t b) { return a * b & ((uint64_t{1} << 46) - 1); }

// The factor that takes the generator `steps` steps on.
__host__ __device__ inline uint64_t leap(uint64_t steps) {
  uint64_t factor = 1;
  for (uint64_t power = kMultiplier; steps != 0; steps /= 2, power = times(power, power)) {
    if (steps % 2 != 0) factor = times(factor, power);
  }
  return factor;
}

__host__ __device__ inline double fraction(uint64_t state) { return static_cast<double>(state) * 0x1p-46; }
