#pragma once

#include <chrono>
#include <cstdint>
#include <span>

#include "tools/memtest/bench.h"

namespace fargpu::tools::memtest {

struct Round {
  const Bench& bench;
  unsigned number;
  uint32_t random;
  std::chrono::milliseconds fade;
};

struct Test {
  const char* name;
  unsigned rounds;
  void (*run)(const Round&);
};

// The eleven patterns that Kindratenko and others (2009) used on the GPU clusters of NCSA.
std::span<const Test> tests();

}  // namespace fargpu::tools::memtest
