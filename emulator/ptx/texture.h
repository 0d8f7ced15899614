// A texture or surface object is the device address of one of these, which the emulator's driver writes.
#pragma once

#include <array>
#include <cstdint>

namespace fargpu::emulator::ptx {

// Rows of texels. A slice is a step in depth, a layer, or a face of a cube.
struct Texels {
  uint64_t address = 0;
  uint64_t pitch = 0;
  std::array<uint32_t, 3> size{};  // Width, height and slices.
};

struct alignas(1024) Sampler {
  enum Channel : uint8_t { kUnsigned, kSigned, kFloat };
  enum Edge : uint8_t { kWrap, kClamp, kMirror, kBorder };  // As CUaddress_mode.

  std::array<Texels, 18> levels{};
  uint32_t level_count = 1;
  Channel channel = kUnsigned;
  uint8_t channel_bytes = 1;
  uint8_t channels = 1;
  bool as_fraction = false;  // Integers are read as floats of at most 1.
  bool normalized = false;
  bool linear = false;
  bool linear_between_levels = false;
  std::array<Edge, 3> edges{};
  std::array<float, 4> border{};
  float level_bias = 0;
  float first_level = 0;
  float last_level = 0;
};

}  // namespace fargpu::emulator::ptx
