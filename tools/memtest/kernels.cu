// A value is never checked by the kernel that wrote it, so that it has to reach memory in between.
#include "tools/memtest/pattern.h"

using namespace fargpu::tools::memtest;

namespace {

struct __align__(16) Line {
  uint32_t words[kWordsInLine];
};

__device__ uint32_t value_of(const Pattern& pattern, const Span& span, uint64_t word) {
  uint32_t value = pattern.seed;
  if (pattern.kind == Pattern::kOwnAddress) {
    value = static_cast<uint32_t>((span.address + word / 2 * 8) >> word % 2 * 32);
  } else if (pattern.kind == Pattern::kWalking) {
    value = 1U << (word + pattern.seed) % 32;
  } else if (pattern.kind == Pattern::kRandom) {
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
    const uint64_t mixed = (word + (uint64_t{pattern.seed} << 32)) * kGolden;
    value = static_cast<uint32_t>((mixed ^ mixed >> 31) * kGolden >> 32);
  }
  return value ^ pattern.flip;
}

__device__ bool holds(const Selection& selection, uint64_t word) {
  if (selection.kind == Selection::kAll) return true;
  if (selection.kind == Selection::kAddressBits) return (word & (word - 1)) == 0;
  return (word % kModulus == selection.residue) == (selection.kind == Selection::kResidue);
}

template <class Visit>
__device__ void each_line(const Span& span, bool downwards, const Visit& visit) {
  const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
  for (uint64_t step = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; step < span.lines; step += threads) {
    const uint64_t line = downwards ? span.lines - 1 - step : step;
    visit(reinterpret_cast<Line*>(span.address)[line], line * kWordsInLine);
  }
}

__device__ void expect(const Span& span, uint64_t word, uint32_t expected, uint32_t found, Faults* faults) {
  if (found == expected) return;
  const unsigned long long place = atomicAdd(&faults->count, 1);
  if (place < Faults::kKept) faults->first[place] = {span.address + word * sizeof found, expected, found};
}

}  // namespace

extern "C" __global__ void fill(Span span, Pattern pattern, Selection selection) {
  each_line(span, false, [&](Line& line, uint64_t first) {
    Line values;
    for (unsigned i = 0; i < kWordsInLine; ++i) values.words[i] = value_of(pattern, span, first + i);
    if (selection.kind == Selection::kAll) {
      line = values;
      return;
    }
    for (unsigned i = 0; i < kWordsInLine; ++i) {
      if (holds(selection, first + i)) line.words[i] = values.words[i];
    }
  });
}

extern "C" __global__ void check(Span span, Pattern pattern, Selection selection, Faults* faults) {
  each_line(span, false, [&](const Line& line, uint64_t first) {
    const Line found = line;
    for (unsigned i = 0; i < kWordsInLine; ++i) {
      const uint64_t word = first + i;
      if (holds(selection, word)) expect(span, word, value_of(pattern, span, word), found.words[i], faults);
    }
  });
}

// Checks what an earlier kernel wrote, and leaves its complement.
extern "C" __global__ void invert(Span span, Pattern pattern, int downwards, Faults* faults) {
  each_line(span, downwards != 0, [&](Line& line, uint64_t first) {
    Line values = line;
    for (unsigned i = 0; i < kWordsInLine; ++i) {
      const uint32_t expected = value_of(pattern, span, first + i);
      expect(span, first + i, expected, values.words[i], faults);
      values.words[i] = ~expected;
    }
    line = values;
  });
}

extern "C" __global__ void move(Span source, Line* target) {
  each_line(source, false, [&](const Line& line, uint64_t first) { target[first / kWordsInLine] = line; });
}
