// What a kernel may ask of CUDA's device runtime: launches of kernels and graphs, and a graph's conditions.
#include <driver_types.h>

#include <algorithm>
#include <cstring>

#include "emulator/ptx/thread.h"

namespace fargpu::emulator::ptx {
namespace {

// From cuda_device_runtime_api.h.
constexpr uint64_t kTailLaunchStream = 3;
constexpr uint64_t kFireAndForgetGraphStream = uint64_t{2} << 56;

size_t parameter_bytes(const Kernel& kernel) {
  return kernel.parameters.empty() ? 0 : kernel.parameters.back().offset + kernel.parameters.back().size;
}

// The arguments are the kernel, two dim3 of two words each, and the size of dynamic shared memory.
uint64_t configure_child(Thread& t, std::span<const uint64_t> arguments) {
  const Module& module = t.grid->module;
  const auto entry = std::ranges::find(module.entries, arguments[0] - window(Space::kCode), &Entry::function);
  if (entry == module.entries.end()) t.fail(Ending::kIllegalAddress, "a launch of something that is no kernel");
  Launch child{.kernel = static_cast<size_t>(entry - module.entries.begin()),
               .dynamic_shared_bytes = static_cast<uint32_t>(arguments[5]),
               .variables = t.grid->launch.variables,
               .cancel = t.grid->launch.cancel};
  std::memcpy(child.grid.data(), &arguments[1], sizeof child.grid);
  std::memcpy(child.block.data(), &arguments[3], sizeof child.block);
  if (uint64_t{child.block[0]} * child.block[1] * child.block[2] > uint64_t{kWarpSize} * kWarpSize) return 0;
  const uint64_t buffer = t.grid->machine.heap_allocate(parameter_bytes(module.kernels[child.kernel]) + 1);
  if (buffer != 0) t.grid->configured[buffer] = child;
  return buffer;
}

cudaError_t launch_child(Thread& t, uint64_t buffer, uint64_t stream) {
  const auto child = t.grid->configured.extract(buffer);
  if (child.empty()) return cudaErrorInvalidValue;
  const std::byte* bytes = pointer_to(buffer);
  const size_t size = parameter_bytes(t.grid->module.kernels[child.mapped().kernel]);
  t.grid->children.push_back({child.mapped(), {bytes, bytes + size}, stream == kTailLaunchStream});
  t.grid->machine.heap_free(buffer);
  return cudaSuccess;
}

template <class Word>
cudaError_t store_word(Thread& t, uint64_t address, Word value) {
  std::memcpy(t.locate(Space::kGeneric, address, sizeof value, true), &value, sizeof value);
  return cudaSuccess;
}

}  // namespace

std::optional<uint64_t> call_device_runtime(Thread& t, std::string_view name, std::span<const uint64_t> arguments) {
  // A conditional handle is the address of its value.
  if (name == "cudaGraphSetConditional") return store_word(t, arguments[0], static_cast<uint32_t>(arguments[1]));
  if (name == "cudaGraphLaunch") {
    if (arguments[1] != kFireAndForgetGraphStream) t.fail(Ending::kUnimplemented, "a graph's tail or sibling launch");
    return t.grid->machine.launch_graph(arguments[0]) ? cudaSuccess : cudaErrorInvalidValue;
  }
  if (name == "__cudaCDP2GetParameterBufferV2") return configure_child(t, arguments);
  if (name == "__cudaCDP2LaunchDeviceV2") return launch_child(t, arguments[0], arguments[1]);
  // Children run one at a time in the order of their launches, which suits any streams.
  if (name == "__cudaCDP2StreamCreateWithFlags") return store_word(t, arguments[0], uint64_t{0});
  if (name == "__cudaCDP2StreamDestroy") return cudaSuccess;
  return std::nullopt;
}

}  // namespace fargpu::emulator::ptx
