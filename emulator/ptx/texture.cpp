// tex, suld.b and sust.b, on objects. The arithmetic is that of "Texture Fetching" in CUDA's programming guide.
#include "emulator/ptx/texture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator/ptx/decoder.h"
#include "emulator/ptx/float_format.h"
#include "emulator/ptx/handlers.h"

namespace fargpu::emulator::ptx {
namespace {

// These have more operands than an instruction has slots, so slot 0 is the first of a run that holds them all.
enum TextureOperand : uint8_t { kValues = 0, kObject = 4, kLayer, kCoordinates, kLevel = kCoordinates + 3, kOperands };
enum TextureMode : uint8_t { kAxes, kCube, kByIndex, kValueBytes, kValueCount, kOutside };
enum Outside : uint8_t { kTrapOutside, kClampOutside, kZeroOutside };

using Texel = std::array<uint64_t, 4>;
using Point = std::array<float, 3>;
using Index = std::array<int64_t, 3>;

const Sampler& sampler_at(Thread& t, uint64_t object) {
  return *reinterpret_cast<const Sampler*>(t.locate(Space::kGeneric, object, sizeof(Sampler), false));
}

uint64_t row_of(const Texels& level, const Index& at) {
  return level.address + (at[2] * level.size[1] + at[1]) * level.pitch;
}

Texel read_texel(Thread& t, const Sampler& sampler, const Texels& level, const Index& at) {
  const size_t width = sampler.channel_bytes;
  const size_t size = width * sampler.channels;
  const std::byte* bytes = t.locate(Space::kGeneric, row_of(level, at) + at[0] * size, size, false);
  const bool is_signed = sampler.channel == Sampler::kSigned;
  Texel texel{};
  for (size_t i = 0; i < sampler.channels; ++i) {
    std::memcpy(&texel[i], bytes + i * width, width);
    texel[i] = extend(texel[i], 8 * width, is_signed);
    if (sampler.channel == Sampler::kFloat && width == 2) {
      texel[i] = to_bits(static_cast<float>(decode(texel[i], {Type::kFloat, 16})));
    } else if (sampler.as_fraction) {
      const auto largest = static_cast<float>(low_bits(8 * width - (is_signed ? 1 : 0)));
      texel[i] = to_bits(std::max(static_cast<float>(static_cast<int64_t>(texel[i])) / largest, -1.0F));
    }
  }
  return texel;
}

Texel read_near(Thread& t, const Sampler& sampler, const Texels& level, Index at, size_t axes) {
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t size = level.size[axis];
    int64_t& i = at[axis];
    const Sampler::Edge edge = sampler.edges[axis];
    if (edge == Sampler::kBorder && (i < 0 || i >= size)) {
      Texel border{};
      std::ranges::transform(sampler.border, border.begin(), to_bits<float>);
      return border;
    }
    if (sampler.normalized && (edge == Sampler::kWrap || edge == Sampler::kMirror)) {
      const int64_t period = edge == Sampler::kWrap ? size : 2 * size;
      i = (i % period + period) % period;
      if (i >= size) i = period - 1 - i;
    }
    i = std::clamp<int64_t>(i, 0, size - 1);
  }
  return read_texel(t, sampler, level, at);
}

void add_weighted(Texel& sum, const Texel& texel, float weight) {
  for (size_t i = 0; i < sum.size(); ++i)
    sum[i] = to_bits(from_bits<float>(sum[i]) + weight * from_bits<float>(texel[i]));
}

// A GPU keeps eight bits of a weight's fraction.
float weight_of(float position) { return std::round((position - std::floor(position)) * 256) / 256; }

Texel sample(Thread& t, const Sampler& sampler, const Texels& level, const Point& point, size_t axes, int64_t slice) {
  constexpr float kFar = 1e15F;
  Index first{0, 0, slice};
  Point weights{};
  for (size_t axis = 0; axis < axes; ++axis) {
    const float scale = sampler.normalized ? static_cast<float>(level.size[axis]) : 1;
    const float wanted = point[axis] * scale - (sampler.linear ? 0.5F : 0);
    const float position = std::isnan(wanted) ? 0 : std::clamp(wanted, -kFar, kFar);
    first[axis] = static_cast<int64_t>(std::floor(position));
    weights[axis] = weight_of(position);
  }
  if (!sampler.linear) return read_near(t, sampler, level, first, axes);
  Texel sum{};
  for (unsigned corner = 0; corner < 1U << axes; ++corner) {
    Index at = first;
    float weight = 1;
    for (size_t axis = 0; axis < axes; ++axis) {
      const bool far = (corner >> axis & 1) != 0;
      at[axis] += far ? 1 : 0;
      weight *= far ? weights[axis] : 1 - weights[axis];
    }
    if (weight != 0) add_weighted(sum, read_near(t, sampler, level, at, axes), weight);
  }
  return sum;
}

// Turns a direction into a point from 0 to 1 on a face, and returns that face.
int64_t project_on_cube(Point& point) {
  const auto [x, y, z] = point;
  const size_t axis = std::abs(z) >= std::abs(x) && std::abs(z) >= std::abs(y) ? 2 : std::abs(y) >= std::abs(x) ? 1 : 0;
  const size_t face = 2 * axis + (point[axis] < 0 ? 1 : 0);
  const float major = std::abs(point[axis]);
  const std::array<std::array<float, 2>, 6> on_face{{{-z, -y}, {z, -y}, {x, z}, {x, -z}, {x, -y}, {-x, -y}}};
  point = {(on_face[face][0] / major + 1) / 2, (on_face[face][1] / major + 1) / 2, 0};
  return static_cast<int64_t>(face);
}

Texel sample_levels(Thread& t, const Instruction* in, const uint64_t* operands, const Sampler& given) {
  Sampler sampler = given;
  Point point{};
  std::transform(operands + kCoordinates, operands + kLevel, point.begin(), from_bits<float>);
  const bool cube = in->modes[kCube] != 0;
  const uint32_t faces = cube ? 6 : 1;
  const uint32_t layers = std::max(sampler.levels[0].size[2] / faces, 1U);
  int64_t slice = int64_t{std::min(static_cast<uint32_t>(operands[kLayer]), layers - 1)} * faces;
  if (cube) {
    slice += project_on_cube(point);
    sampler.normalized = true;
    sampler.edges.fill(Sampler::kClamp);
  }
  const size_t axes = cube ? 2 : in->modes[kAxes];
  const float wanted = from_bits<float>(operands[kLevel]) + sampler.level_bias;
  const float allowed = std::fmin(std::fmax(wanted, sampler.first_level), sampler.last_level);
  const float level = std::fmin(std::fmax(allowed, 0.0F), static_cast<float>(sampler.level_count - 1));
  const auto from = [&](float whole) {
    return sample(t, sampler, sampler.levels.at(static_cast<size_t>(whole)), point, axes, slice);
  };
  if (!sampler.linear_between_levels || level == std::floor(level)) return from(std::round(level));
  Texel sum{};
  add_weighted(sum, from(std::floor(level)), 1 - weight_of(level));
  add_weighted(sum, from(std::ceil(level)), weight_of(level));
  return sum;
}

const Instruction* fetch_texel(Thread& t, const Instruction* in) {
  uint64_t* operands = t.r + in->slots[0];
  const Sampler& sampler = sampler_at(t, operands[kObject]);
  Texel texel{};
  if (in->modes[kByIndex] == 0) {
    texel = sample_levels(t, in, operands, sampler);
  } else if (const auto x = static_cast<uint32_t>(operands[kCoordinates]); x < sampler.levels[0].size[0]) {
    texel = read_texel(t, sampler, sampler.levels[0], {x, 0, 0});
  }
  std::ranges::copy(texel, operands + kValues);
  return in + 1;
}

// Null outside the surface. Its x counts bytes.
std::byte* on_surface(Thread& t, const Instruction* in, bool writing) {
  const uint64_t* operands = t.r + in->slots[0];
  const Sampler& sampler = sampler_at(t, operands[kObject]);
  const Texels& level = sampler.levels[0];
  const int64_t size = int64_t{in->modes[kValueBytes]} * in->modes[kValueCount];
  const Index last{static_cast<int64_t>(level.pitch) - size, level.size[1] - 1, level.size[2] - 1};
  Index at{0, 0, static_cast<uint32_t>(operands[kLayer])};
  for (size_t axis = 0; axis < in->modes[kAxes]; ++axis) at[axis] = static_cast<int32_t>(operands[kCoordinates + axis]);
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (at[axis] >= 0 && at[axis] <= last[axis]) continue;
    if (in->modes[kOutside] == kZeroOutside) return nullptr;
    if (in->modes[kOutside] == kTrapOutside) t.fail(Ending::kIllegalAddress, "an access outside a surface");
    at[axis] = at[axis] < 0 ? 0 : last[axis];
  }
  return t.locate(Space::kGeneric, row_of(level, at) + at[0], size, writing);
}

template <bool kStore>
const Instruction* access_surface(Thread& t, const Instruction* in) {
  uint64_t* values = t.r + in->slots[0] + kValues;
  const size_t width = in->modes[kValueBytes];
  std::byte* bytes = on_surface(t, in, kStore);
  if (!kStore) std::fill_n(values, 4, 0);
  for (size_t i = 0; bytes != nullptr && i < in->modes[kValueCount]; ++i) {
    kStore ? std::memcpy(bytes + i * width, &values[i], width) : std::memcpy(&values[i], bytes + i * width, width);
  }
  return in + 1;
}

std::span<const Operand> items_of(const Operand& operand) {
  return operand.kind == Operand::kVector ? std::span(operand.items) : std::span(&operand, 1);
}

// Moves `[object, {layer, coordinates}]` into a new run of slots, and returns the first.
Slot gather_address(Decoder& d, const Operand& address, bool layered, size_t axes, Type type) {
  if (address.kind != Operand::kAddress || address.items.size() != 2) d.unimplemented();
  const std::span<const Operand> given = items_of(address.items[1]);
  const size_t skipped = layered ? 1 : 0;
  if (given.size() < skipped + axes) d.reject("lacks a coordinate");
  const Slot first = d.new_slots(kOperands);
  d.emit(kMove, {first + kObject, d.source(address.items[0])});
  if (layered) d.emit(kMove, {first + kLayer, d.source(given[0])});
  for (Slot axis = 0; axis < axes; ++axis) {
    d.emit(kMove, {first + kCoordinates + axis, d.source(given[skipped + axis], type)});
  }
  return first;
}

}  // namespace

bool decode_texture(Decoder& d) {
  const bool texture = d.is("tex");
  const bool store = d.is("sust");
  if (!texture && !store && !d.is("suld")) return false;
  const auto geometry = d.take_one({".1d", ".2d", ".3d", ".cube", ".a1d", ".a2d", ".a3d", ".acube"});
  if (!geometry) d.unimplemented();
  const bool cube = *geometry % 4 == 3;
  const uint8_t axes = cube ? 3 : *geometry % 4 + 1;
  const uint8_t count = d.take(".v4") ? 4 : d.take(".v2") ? 2 : 1;
  const std::span<const Operand> values = items_of(d.operand(store ? 1 : 0));
  if (values.size() != count) d.unimplemented();

  const Type coordinate = texture ? d.type(1) : kB32;
  const Slot first = gather_address(d, d.operand(store ? 0 : 1), *geometry >= 4, axes, coordinate);
  if (texture) {
    const bool level = d.take(".level");
    d.take(".base");
    const bool by_index = !coordinate.is_float();
    if (d.operand_count() != (level ? 3 : 2) || d.type().bits != 32 || (by_index && *geometry != 0)) d.unimplemented();
    if (level) d.emit(kMove, {first + kLevel, d.source(2, kF32)});
    d.emit(fetch_texel, {first}, {axes, cube, by_index});
  } else {
    const auto outside = d.take_one({".trap", ".clamp", ".zero"});
    d.take_one({".ca", ".cg", ".cs", ".cv", ".wb", ".wt"});
    if (!d.take(".b") || !outside || cube) d.unimplemented();
    for (Slot i = 0; store && i < count; ++i) d.emit(kMove, {first + kValues + i, d.source(values[i])});
    d.emit(store ? access_surface<true> : access_surface<false>, {first},
           {axes, 0, 0, static_cast<uint8_t>(d.type().size()), count, *outside});
  }
  for (Slot i = 0; !store && i < count; ++i) d.emit(kMove, {d.destination(values[i]), first + kValues + i});
  return true;
}

}  // namespace fargpu::emulator::ptx
