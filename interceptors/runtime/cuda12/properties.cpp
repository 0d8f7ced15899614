// CUDA 12's cudaDeviceProp, which has eight members that CUDA 13 dropped from among the others.
#include <array>
#include <cstddef>
#include <cstring>

#include "interceptors/runtime/cuda12/adapter.h"

namespace fargpu::runtime {
namespace {

// The sizes and offsets below are those of driver_types.h in CUDA 12.0 to 12.9.
using OldProperties = std::array<std::byte, 1032>;
// The symbol without _v2 serves callers that know only the members of CUDA 11.
constexpr size_t kCuda11PropertiesSize = 728;

// Neighbouring members that both versions have.
struct MemberRun {
  size_t old_offset;
  size_t offset;
  size_t end;
};

#define RUN(old_offset, first, last) \
  {old_offset, offsetof(cudaDeviceProp, first), offsetof(cudaDeviceProp, last) + sizeof(cudaDeviceProp::last)}
constexpr MemberRun kMemberRuns[] = {
    RUN(0, name, maxGridSize),
    RUN(352, totalConstMem, texturePitchAlignment),
    RUN(388, multiProcessorCount, multiProcessorCount),
    RUN(396, integrated, canMapHostMemory),
    RUN(408, maxTexture1D, maxTexture1DMipmap),
    RUN(420, maxTexture2D, maxSurfaceCubemapLayered),
    RUN(568, surfaceAlignment, unifiedAddressing),
    RUN(612, memoryBusWidth, localL1CacheSupported),
    RUN(640, sharedMemPerMultiprocessor, hostNativeAtomicSupported),
    RUN(672, pageableMemoryAccess, cooperativeLaunch),
    RUN(696, sharedMemPerBlockOptin, unifiedFunctionPointers),
};
#undef RUN

constexpr std::pair<size_t, CUdevice_attribute> kDroppedMembers[] = {
    {348, CU_DEVICE_ATTRIBUTE_CLOCK_RATE},
    {384, CU_DEVICE_ATTRIBUTE_GPU_OVERLAP},
    {392, CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT},
    {404, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE},
    {416, CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LINEAR_WIDTH},
    {608, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE},
    {668, CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO},
    {692, CU_DEVICE_ATTRIBUTE_COOPERATIVE_MULTI_DEVICE_LAUNCH},
};

cudaError_t give_old_properties(void* output, size_t size, int device) {
  return recorded([&]() -> Status {
    if (output == nullptr) return cudaErrorInvalidValue;
    cudaDeviceProp current{};
    RETURN_IF_FAILED(cudaGetDeviceProperties(&current, device));
    OldProperties old{};
    for (const MemberRun& run : kMemberRuns) {
      std::memcpy(&old[run.old_offset], reinterpret_cast<std::byte*>(&current) + run.offset, run.end - run.offset);
    }
    for (const auto& [offset, attribute] : kDroppedMembers) {
      int value = 0;
      RETURN_IF_FAILED(Status(cuDeviceGetAttribute(&value, attribute, device)).ignoring(cudaErrorInvalidValue));
      std::memcpy(&old[offset], &value, sizeof value);
    }
    std::memcpy(output, old.data(), size);
    return cudaSuccess;
  });
}

}  // namespace

RUNTIME_API cudaError_t CUDA12(cudaGetDeviceProperties_v2)(void* properties, int device) {
  return give_old_properties(properties, sizeof(OldProperties), device);
}

RUNTIME_API cudaError_t CUDA12(cudaGetDeviceProperties)(void* properties, int device) {
  return give_old_properties(properties, kCuda11PropertiesSize, device);
}

RUNTIME_API cudaError_t CUDA12(cudaChooseDevice)(int* device, const std::byte* wanted) {
  if (wanted == nullptr) return cudaChooseDevice(device, nullptr);
  cudaDeviceProp current{};
  for (const MemberRun& run : kMemberRuns) {
    std::memcpy(reinterpret_cast<std::byte*>(&current) + run.offset, wanted + run.old_offset, run.end - run.offset);
  }
  return cudaChooseDevice(device, &current);
}

}  // namespace fargpu::runtime
