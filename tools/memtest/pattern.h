// What the host and the kernels of the memory test agree on. Memory is tested in 32-bit words, four at a time.
#pragma once

#include <cstdint>

namespace fargpu::tools::memtest {

inline constexpr unsigned kWordsInLine = 4;
inline constexpr unsigned kModulus = 20;

// The value of each word.
struct Pattern {
  enum Kind : uint32_t {
    kConstant,    // `seed`.
    kOwnAddress,  // Each pair of words holds its own address.
    kWalking,     // One bit, which starts at `seed` and moves by one with each word.
    kRandom,      // A hash of `seed` and the word's number.
  };

  Kind kind = kConstant;
  uint32_t seed = 0;
  uint32_t flip = 0;  // Bits to invert.
  uint32_t unused = 0;
};

// The words that a kernel writes or checks.
struct Selection {
  enum Kind : uint32_t {
    kAll,
    kAddressBits,  // Those whose number has at most one bit set.
    kResidue,      // Those whose number is `residue` modulo kModulus.
    kOtherResidues,
  };

  Kind kind = kAll;
  uint32_t residue = 0;
};

struct Span {
  uint64_t address = 0;
  uint64_t lines = 0;
};

struct Fault {
  uint64_t address;
  uint32_t expected;
  uint32_t found;
};

struct Faults {
  static constexpr unsigned kKept = 8;

  unsigned long long count;
  Fault first[kKept];  // NOLINT(modernize-avoid-c-arrays): device code cannot use std::array.
};

}  // namespace fargpu::tools::memtest
