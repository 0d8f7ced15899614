// Functions whose parameters CUDA 13 changed, and those that it removed.
#include <algorithm>
#include <climits>
#include <cstdint>
#include <vector>

#include "interceptors/runtime/cuda12/adapter.h"
#include "interceptors/runtime/registry.h"

namespace fargpu::runtime {
namespace {

// The last CUDA 12. Its ABI includes that of each earlier one.
constexpr int kCuda12Version = 12090;

// cudaLaunchParams.
struct OldLaunch {
  const void* entry;
  uint3 grid;
  uint3 block;
  void** arguments;
  size_t shared;
  cudaStream_t stream;
};

cudaMemLocation location_of_ordinal(int device) {
  return device == cudaCpuDeviceId ? cudaMemLocation{cudaMemLocationTypeHost, 0}
                                   : cudaMemLocation{cudaMemLocationTypeDevice, device};
}

}  // namespace

// The driver's batches of CUDA 12, which say which copy failed. Its header gives their names to CUDA 13's.
CUresult copy_batch_with_index(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                               CUmemcpyAttributes* attributes, size_t* starts, size_t attribute_count, size_t* failed,
                               CUstream stream) asm("cuMemcpyBatchAsync");
CUresult copy_3d_batch_with_index(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, size_t* failed,
                                  unsigned long long flags, CUstream stream) asm("cuMemcpy3DBatchAsync");

RUNTIME_API cudaError_t CUDA12(cudaRuntimeGetVersion)(int* version) {
  const cudaError_t result = cudaRuntimeGetVersion(version);
  if (result == cudaSuccess) *version = kCuda12Version;
  return result;
}

RUNTIME_API cudaError_t CUDA12(cudaGetDriverEntryPoint)(const char* symbol, void** function, unsigned long long flags,
                                                        cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(symbol, function, kCuda12Version, flags, result);
}

RUNTIME_API cudaError_t CUDA12(cudaGetDriverEntryPoint_ptsz)(const char* symbol, void** function,
                                                             unsigned long long flags,
                                                             cudaDriverEntryPointQueryResult* result) {
  const PerThreadDefault scope;
  return CUDA12(cudaGetDriverEntryPoint)(symbol, function, flags, result);
}

// Both convert only for a GPU without double precision, and CUDA 12 supports none.
RUNTIME_API cudaError_t CUDA12(cudaSetDoubleForDevice)(double* /*value*/) { return cudaSuccess; }
RUNTIME_API cudaError_t CUDA12(cudaSetDoubleForHost)(double* /*value*/) { return cudaSuccess; }

RUNTIME_API cudaError_t CUDA12(cudaLaunchCooperativeKernelMultiDevice)(const OldLaunch* launches, unsigned count,
                                                                       unsigned flags) {
  return with_context([&]() -> Status {
    if (launches == nullptr || count == 0 || count > kMaxDevices) return cudaErrorInvalidValue;
    std::vector<CUDA_LAUNCH_PARAMS> converted;
    for (unsigned i = 0; i < count; ++i) {
      const auto& [entry, grid, block, arguments, shared, stream] = launches[i];
      CUkernel kernel = nullptr;
      RETURN_IF_FAILED(find_kernel(entry, &kernel));
      converted.push_back({reinterpret_cast<CUfunction>(kernel), grid.x, grid.y, grid.z, block.x, block.y, block.z,
                           static_cast<unsigned>(std::min<size_t>(shared, UINT_MAX)), stream, arguments});
    }
    return cuLaunchCooperativeKernelMultiDevice(converted.data(), count, flags);
  });
}

// ---- Memory ----

RUNTIME_API cudaError_t CUDA12(cudaMemAdvise)(const void* start, size_t size, cudaMemoryAdvise advice, int device) {
  // These kinds ignore the device, which programs then fill with anything.
  const bool ignored = advice == cudaMemAdviseSetReadMostly || advice == cudaMemAdviseUnsetReadMostly ||
                       advice == cudaMemAdviseUnsetPreferredLocation;
  return cudaMemAdvise(start, size, advice, location_of_ordinal(ignored ? cudaCpuDeviceId : device));
}

RUNTIME_API cudaError_t CUDA12(cudaMemPrefetchAsync)(const void* start, size_t size, int device, cudaStream_t stream) {
  return cudaMemPrefetchAsync(start, size, location_of_ordinal(device), 0, stream);
}

RUNTIME_API cudaError_t CUDA12(cudaMemPrefetchAsync_ptsz)(const void* start, size_t size, int device,
                                                          cudaStream_t stream) {
  return CUDA12(cudaMemPrefetchAsync)(start, size, device, or_per_thread(stream));
}

RUNTIME_API cudaError_t CUDA12(cudaMemcpyBatchAsync)(void** targets, void** sources, size_t* sizes, size_t count,
                                                     cudaMemcpyAttributes* attributes, size_t* starts,
                                                     size_t attribute_count, size_t* failed, cudaStream_t stream) {
  return forward(copy_batch_with_index, targets, sources, sizes, count, attributes, starts, attribute_count, failed,
                 stream);
}

RUNTIME_API cudaError_t CUDA12(cudaMemcpyBatchAsync_ptsz)(void** targets, void** sources, size_t* sizes, size_t count,
                                                          cudaMemcpyAttributes* attributes, size_t* starts,
                                                          size_t attribute_count, size_t* failed, cudaStream_t stream) {
  return CUDA12(cudaMemcpyBatchAsync)(targets, sources, sizes, count, attributes, starts, attribute_count, failed,
                                      or_per_thread(stream));
}

RUNTIME_API cudaError_t CUDA12(cudaMemcpy3DBatchAsync)(size_t count, cudaMemcpy3DBatchOp* copies, size_t* failed,
                                                       unsigned long long flags, cudaStream_t stream) {
  return forward(copy_3d_batch_with_index, count, copies, failed, flags, stream);
}

RUNTIME_API cudaError_t CUDA12(cudaMemcpy3DBatchAsync_ptsz)(size_t count, cudaMemcpy3DBatchOp* copies, size_t* failed,
                                                            unsigned long long flags, cudaStream_t stream) {
  return CUDA12(cudaMemcpy3DBatchAsync)(count, copies, failed, flags, or_per_thread(stream));
}

// ---- Graphs, before edges had data ----

RUNTIME_API cudaError_t CUDA12(cudaGraphAddNode)(cudaGraphNode_t* node, cudaGraph_t graph,
                                                 const cudaGraphNode_t* dependencies, size_t count,
                                                 cudaGraphNodeParams* parameters) {
  return cudaGraphAddNode(node, graph, dependencies, nullptr, count, parameters);
}

RUNTIME_API cudaError_t CUDA12(cudaGraphAddDependencies)(cudaGraph_t graph, const cudaGraphNode_t* from,
                                                         const cudaGraphNode_t* to, size_t count) {
  return cudaGraphAddDependencies(graph, from, to, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaGraphRemoveDependencies)(cudaGraph_t graph, const cudaGraphNode_t* from,
                                                            const cudaGraphNode_t* to, size_t count) {
  return cudaGraphRemoveDependencies(graph, from, to, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaGraphGetEdges)(cudaGraph_t graph, cudaGraphNode_t* from, cudaGraphNode_t* to,
                                                  size_t* count) {
  return cudaGraphGetEdges(graph, from, to, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaGraphNodeGetDependencies)(cudaGraphNode_t node, cudaGraphNode_t* nodes,
                                                             size_t* count) {
  return cudaGraphNodeGetDependencies(node, nodes, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaGraphNodeGetDependentNodes)(cudaGraphNode_t node, cudaGraphNode_t* nodes,
                                                               size_t* count) {
  return cudaGraphNodeGetDependentNodes(node, nodes, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamGetCaptureInfo)(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                         unsigned long long* id) {
  return cudaStreamGetCaptureInfo(stream, status, id, nullptr, nullptr, nullptr, nullptr);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamGetCaptureInfo_ptsz)(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                              unsigned long long* id) {
  return CUDA12(cudaStreamGetCaptureInfo)(or_per_thread(stream), status, id);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamGetCaptureInfo_v2)(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                            unsigned long long* id, cudaGraph_t* graph,
                                                            const cudaGraphNode_t** nodes, size_t* count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, nullptr, count);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamGetCaptureInfo_v2_ptsz)(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                                                 unsigned long long* id, cudaGraph_t* graph,
                                                                 const cudaGraphNode_t** nodes, size_t* count) {
  return CUDA12(cudaStreamGetCaptureInfo_v2)(or_per_thread(stream), status, id, graph, nodes, count);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamUpdateCaptureDependencies)(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                                    size_t count, unsigned flags) {
  return cudaStreamUpdateCaptureDependencies(stream, nodes, nullptr, count, flags);
}

RUNTIME_API cudaError_t CUDA12(cudaStreamUpdateCaptureDependencies_ptsz)(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                                         size_t count, unsigned flags) {
  return CUDA12(cudaStreamUpdateCaptureDependencies)(or_per_thread(stream), nodes, count, flags);
}

}  // namespace fargpu::runtime
