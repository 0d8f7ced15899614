// The memory under test, and the kernels that work on it.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string_view>

#include "tools/memtest/pattern.h"

namespace fargpu::tools::memtest {

// Throws Error, naming `step`, unless it succeeded.
void must(CUresult status, std::string_view step);

// Needs a current context, which frees what it holds. Its members throw Error.
class Bench {
 public:
  // `bytes` is rounded down to whole lines in each half. 0 takes all that is free, less a margin for the driver.
  Bench(CUdevice device, uint64_t bytes);

  Span all() const { return all_; }
  uint64_t bytes() const;
  // 0 or 1.
  Span half(unsigned which) const;

  // These only queue work.
  void fill(Span span, Pattern pattern, Selection selection = {}) const;
  void check(Span span, Pattern pattern, Selection selection = {}) const;
  void invert(Pattern pattern, bool downwards) const;
  void move(Span source, Span target) const;

  void wait() const;
  // Waits, and returns what the checks have found since the last call.
  Faults take_faults() const;

 private:
  template <class... Rest>
  void launch(const char* kernel, Span span, Rest... rest) const;

  CUmodule module_ = nullptr;
  uint64_t most_blocks_ = 0;
  CUdeviceptr faults_ = 0;
  Span all_;
};

}  // namespace fargpu::tools::memtest
