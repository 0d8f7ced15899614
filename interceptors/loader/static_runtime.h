#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "interceptors/loader/elf_file.h"

namespace fargpu::loader {

// Every release of NVIDIA's runtime defines this function.
inline constexpr std::string_view kRuntimeMark = "__cudaRegisterFatBinary";

enum class RuntimeRelease : uint8_t { kOlder, kCuda12, kCuda13 };

// A public function of a static runtime.
struct EntryPoint {
  std::string_view name;
  uint64_t address = 0;
  uint64_t room = 0;  // Bytes that may be overwritten: the function and the padding after it.
};

// One copy of libcudart_static.a inside an object.
struct StaticRuntime {
  RuntimeRelease release = RuntimeRelease::kOlder;
  std::vector<EntryPoint> entry_points;  // By rising address; never empty.
};

// Finds the runtimes among an object's functions, which are sorted by address.
std::vector<StaticRuntime> find_static_runtimes(std::span<const FunctionSymbol> functions);

}  // namespace fargpu::loader
