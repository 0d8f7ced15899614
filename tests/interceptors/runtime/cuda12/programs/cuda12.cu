// Cases for CUDA 12's nvcc: what its runtime and its driver do otherwise than CUDA 13's.
#include <cuda.h>

#include <cstring>

#include "tests/cases/case.h"

namespace {

// Shows a write past the end of a structure.
template <class T>
struct Guarded {
  Guarded() { std::memset(static_cast<void*>(this), 0x5a, sizeof *this); }
  ~Guarded() {
    for (const char byte : after) CHECK_EQ(byte, 0x5a);
  }

  T value;
  char after[128];
};

int attribute(cudaDeviceAttr name) {
  int value = 0;
  OK(cudaDeviceGetAttribute(&value, name, 0));
  return value;
}

}  // namespace

CASE(kernels_run_and_the_version_is_12) {
  int version = 0;
  OK(cudaRuntimeGetVersion(&version));
  CHECK_EQ(version / 1000, 12);
  int* word = on_device(1);
  add(word, 1, 7);
  OK(cudaThreadSynchronize());
  CHECK_EQ(read_word(word), 7);
  size_t limit = 0;
  OK(cudaThreadSetLimit(cudaLimitStackSize, 4096));
  OK(cudaThreadGetLimit(&limit, cudaLimitStackSize));
  CHECK_EQ(limit, 4096);
  OK(cudaThreadExit());
}

CASE(properties_have_their_old_places) {
  Guarded<cudaDeviceProp> guarded;
  const cudaDeviceProp& seen = guarded.value;
  OK(cudaGetDeviceProperties(&guarded.value, 0));
#define SAME(member, name) CHECK_EQ(seen.member, attribute(cudaDevAttr##name))
  SAME(maxGridSize[2], MaxGridDimZ);
  SAME(clockRate, ClockRate);
  SAME(totalConstMem, TotalConstantMemory);
  SAME(texturePitchAlignment, TexturePitchAlignment);
  SAME(deviceOverlap, GpuOverlap);
  SAME(multiProcessorCount, MultiProcessorCount);
  SAME(kernelExecTimeoutEnabled, KernelExecTimeout);
  SAME(canMapHostMemory, CanMapHostMemory);
  SAME(computeMode, ComputeMode);
  SAME(maxTexture1D, MaxTexture1DWidth);
  SAME(maxTexture1DLinear, MaxTexture1DLinearWidth);
  SAME(maxTexture2D[1], MaxTexture2DHeight);
  SAME(maxSurfaceCubemapLayered[1], MaxSurfaceCubemapLayeredLayers);
  SAME(surfaceAlignment, SurfaceAlignment);
  SAME(unifiedAddressing, UnifiedAddressing);
  SAME(memoryClockRate, MemoryClockRate);
  SAME(memoryBusWidth, GlobalMemoryBusWidth);
  SAME(localL1CacheSupported, LocalL1CacheSupported);
  SAME(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
  SAME(singleToDoublePrecisionPerfRatio, SingleToDoublePrecisionPerfRatio);
  SAME(computePreemptionSupported, ComputePreemptionSupported);
  SAME(cooperativeLaunch, CooperativeLaunch);
  SAME(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
  SAME(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
  SAME(memoryPoolsSupported, MemoryPoolsSupported);
  SAME(clusterLaunch, ClusterLaunch);
  int device = -1;
  OK(cudaChooseDevice(&device, &seen));
  CHECK_EQ(device, 0);
  CHECK_EQ(cudaGetDeviceProperties(&guarded.value, 1000), cudaErrorInvalidDevice);
  CHECK_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

CASE(pointer_attributes_stay_short) {
  Guarded<cudaPointerAttributes> seen;
  int* word = on_device(1);
  OK(cudaPointerGetAttributes(&seen.value, word));
  CHECK_EQ(seen.value.type, cudaMemoryTypeDevice);
  CHECK(seen.value.devicePointer == word);
}

CASE(resource_descriptions_stay_short) {
  Guarded<cudaResourceDesc> given, seen;
  given.value = {cudaResourceTypeLinear};
  given.value.res.linear = {on_device(64), cudaCreateChannelDesc<int>(), 256};
  const cudaTextureDesc sampling{};
  cudaTextureObject_t texture = 0;
  OK(cudaCreateTextureObject(&texture, &given.value, &sampling, nullptr));
  OK(cudaGetTextureObjectResourceDesc(&seen.value, texture));
  CHECK(seen.value.res.linear.devPtr == given.value.res.linear.devPtr);
  CHECK_EQ(seen.value.res.linear.sizeInBytes, 256);
}

CASE(advice_and_prefetches_name_a_device_by_its_number) {
  int* word = nullptr;
  OK(cudaMallocManaged(&word, sizeof(int)));
  *word = 4;
  for (const int device : {0, cudaCpuDeviceId}) {
    int seen = cudaInvalidDeviceId;
    OK(cudaMemAdvise(word, sizeof(int), cudaMemAdviseSetPreferredLocation, device));
    OK(cudaMemRangeGetAttribute(&seen, sizeof seen, cudaMemRangeAttributePreferredLocation, word, sizeof(int)));
    CHECK_EQ(seen, device);
    OK(cudaMemPrefetchAsync(word, sizeof(int), device));
    add(word, 1, 1);
  }
  OK(cudaDeviceSynchronize());
  CHECK_EQ(*word, 6);
}

CASE(a_node_is_added_without_edge_data) {
  int* word = on_device(1);
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t node = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaGraphNodeParams parameters{cudaGraphNodeTypeMemset};
  parameters.memset = {word, 0, 11, sizeof(int), 1, 1};
  OK(cudaGraphCreate(&graph, 0));
  OK(cudaGraphAddNode(&node, graph, nullptr, 0, &parameters));
  OK(cudaGraphInstantiate(&executable, graph, 0));
  OK(cudaGraphLaunch(executable, nullptr));
  CHECK_EQ(read_word(word), 11);
}

CASE(edges_have_no_data) {
  int* word = on_device(1);
  cudaStream_t stream = make_stream();
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  add(word, 1, 1, stream);
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* newest = nullptr;
  size_t count = 0;
  OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &newest, &count));
  CHECK_EQ(count, 1);
  cudaGraphNode_t first = newest[0], second = nullptr, from = nullptr, to = nullptr;
  OK(cudaGraphAddEmptyNode(&second, graph, nullptr, 0));
  OK(cudaGraphAddDependencies(graph, &first, &second, 1));
  OK(cudaStreamUpdateCaptureDependencies(stream, &second, 1, cudaStreamSetCaptureDependencies));
  OK(cudaStreamEndCapture(stream, &graph));

  OK(cudaGraphGetEdges(graph, &from, &to, &count));
  CHECK(from == first && to == second);
  OK(cudaGraphNodeGetDependencies(second, &to, &count));
  OK(cudaGraphNodeGetDependentNodes(first, &from, &count));
  CHECK(from == second && to == first);
  OK(cudaGraphRemoveDependencies(graph, &first, &second, 1));
  OK(cudaGraphGetEdges_v2(graph, nullptr, nullptr, nullptr, &count));
  CHECK_EQ(count, 0);
}

CASE(a_batch_of_copies_has_room_for_a_failed_index) {
  int* words = on_device(2);
  add(words, 1, 9);
  OK(cudaDeviceSynchronize());
  cudaStream_t stream = make_stream();
  void *target = words + 1, *source = words;
  size_t size = sizeof(int), start = 0, failed = 0;
  cudaMemcpyAttributes attributes{cudaMemcpySrcAccessOrderStream};
  OK(cudaMemcpyBatchAsync(&target, &source, &size, 1, &attributes, &start, 1, &failed, stream));
  OK(cudaStreamSynchronize(stream));
  CHECK_EQ(read_word(words + 1), 9);
}

CASE(a_batch_of_copies_names_the_one_that_failed) {
  int* words = on_device(4);
  cudaStream_t stream = make_stream();
  void *targets[] = {words, nullptr}, *sources[] = {words + 2, words + 3};
  size_t sizes[] = {sizeof(int), sizeof(int)}, start = 0, failed = 0;
  cudaMemcpyAttributes attributes{cudaMemcpySrcAccessOrderStream};
  CHECK_EQ(cudaMemcpyBatchAsync(targets, sources, sizes, 2, &attributes, &start, 1, &failed, stream),
           cudaErrorInvalidValue);
  CHECK_EQ(failed, 1);

  cudaMemcpy3DBatchOp boxes[2]{};
  for (int i = 0; i < 2; ++i) {
    boxes[i].src.type = boxes[i].dst.type = cudaMemcpyOperandTypePointer;
    boxes[i].src.op.ptr.ptr = words + 2 + i;
    boxes[i].dst.op.ptr.ptr = words + i;
    boxes[i].srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  }
  boxes[0].extent = {sizeof(int), 1, 1};  // The other is empty, which is not allowed.
  failed = 0;
  CHECK_EQ(cudaMemcpy3DBatchAsync(2, boxes, &failed, 0, stream), cudaErrorInvalidValue);
  CHECK_EQ(failed, 1);
  CHECK_EQ(cudaGetLastError(), cudaErrorInvalidValue);
}

CASE(the_driver_has_its_older_entry_points) {
  CUcontext context = nullptr;
  CUuuid uuid{};
  OK(cuInit(0));
  OK(cuDeviceGetUuid(&uuid, 0));
  OK(cuCtxCreate(&context, 0, 0));
  CUevent start = nullptr;
  OK(cuEventCreate(&start, 0));
  OK(cuEventRecord(start, nullptr));
  OK(cuCtxSynchronize());
  float milliseconds = -1;
  OK(cuEventElapsedTime(&milliseconds, start, start));
  CHECK(milliseconds == 0);

  // CUDA 13's cuCtxGetDevice takes a context too.
  void *by_runtime = nullptr, *by_driver = nullptr, *newer = nullptr;
  OK(cudaGetDriverEntryPoint("cuCtxGetDevice", &by_runtime, cudaEnableDefault));
  OK(cuGetProcAddress("cuCtxGetDevice", &by_driver, CUDA_VERSION, CU_GET_PROC_ADDRESS_DEFAULT, nullptr));
  cuGetProcAddress("cuCtxGetDevice", &newer, 13000, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
  CHECK(by_runtime == by_driver && by_driver != newer);
  CUdevice device = -1;
  OK(reinterpret_cast<decltype(&cuCtxGetDevice)>(by_driver)(&device));
  CHECK_EQ(device, 0);
}
