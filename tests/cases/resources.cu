// Green contexts, the events of a whole context, the error log, and the driver's oldest functions.
#define CUDA_ENABLE_DEPRECATED
#include <cuda.h>

#include <atomic>
#include <cstring>
#include <string>

#include "tests/cases/case.h"

namespace {

__global__ void scale_kernel(int* words, int offset, float factor) {
  const unsigned i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  words[i] = offset + static_cast<int>(factor * static_cast<float>(i));
}

// On the current device, with some of its multiprocessors.
CUgreenCtx make_green(unsigned* multiprocessors) {
  int device = 0;
  OK(cudaGetDevice(&device));
  CUdevResource all{};
  CUdevResource part{};
  CUdevResource rest{};
  unsigned groups = 1;
  OK(cuDeviceGetDevResource(device, &all, CU_DEV_RESOURCE_TYPE_SM));
  OK(cuDevSmResourceSplitByCount(&part, &groups, &all, &rest, 0, 8));
  CHECK(groups == 1 && part.sm.smCount >= 8 && part.sm.smCount + rest.sm.smCount <= all.sm.smCount);
  *multiprocessors = part.sm.smCount;
  CUdevResourceDesc resources = nullptr;
  CUgreenCtx green = nullptr;
  OK(cuDevResourceGenerateDesc(&resources, &part, 1));
  OK(cuGreenCtxCreate(&green, resources, device, CU_GREEN_CTX_DEFAULT_STREAM));
  return green;
}

void use_last_device() {
  int devices = 0;
  OK(cudaGetDeviceCount(&devices));
  OK(cudaSetDevice(devices - 1));
}

}  // namespace

CASE(a_green_stream_shares_the_primary_contexts_memory_code_and_events) {
  use_last_device();
  int* words = on_device(1);
  int* seen = pinned(1);
  cudaEvent_t event = make_event();
  unsigned multiprocessors = 0;
  CUgreenCtx green = make_green(&multiprocessors);
  CUdevResource resource{};
  OK(cuGreenCtxGetDevResource(green, &resource, CU_DEV_RESOURCE_TYPE_SM));
  CHECK_EQ(resource.sm.smCount, multiprocessors);

  CUstream stream = nullptr;
  CUgreenCtx its_green = nullptr;
  CUcontext its_context = nullptr;
  CUcontext primary = nullptr;
  OK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
  OK(cuStreamGetCtx_v2(stream, &its_context, &its_green));
  OK(cuCtxGetCurrent(&primary));
  CHECK(its_green == green && its_context == primary);

  store_late(words, 5, 20, stream);
  OK(cudaEventRecord(event, stream));
  OK(cudaStreamWaitEvent(nullptr, event));
  CHECK_EQ(read_word(words), 5);
  OK(cudaDeviceSynchronize());
  store_late(words, 6, 20, stream);
  OK(cudaMemcpyAsync(seen, words, sizeof(int), kDown, stream));
  OK(cudaDeviceSynchronize());
  CHECK_EQ(*seen, 6);
  OK(cuStreamDestroy(stream));
  OK(cuGreenCtxDestroy(green));
  CHECK_EQ(read_word(words), 6);
}

CASE(what_a_green_context_makes_outlives_it) {
  on_device(1);
  unsigned multiprocessors = 0;
  CUgreenCtx green = make_green(&multiprocessors);
  CUcontext context = nullptr;
  OK(cuCtxFromGreenCtx(&context, green));
  OK(cuCtxPushCurrent(context));
  CUgreenCtx its_green = nullptr;
  OK(cuStreamGetGreenCtx(nullptr, &its_green));
  CHECK(its_green == green);
  const std::vector<int> values = pattern(100000, 1);
  int* words = on_device(values.size());
  cudaEvent_t event = make_event();
  OK(cudaMemcpy(words, values.data(), values.size() * sizeof(int), kUp));
  OK(cuCtxSynchronize());
  OK(cuCtxPopCurrent(nullptr));
  OK(cuGreenCtxDestroy(green));

  OK(cudaEventRecord(event));
  OK(cudaEventSynchronize(event));
  CHECK(read_back(words, values.size()) == values);
  OK(cudaFree(words));
  OK(cudaDeviceReset());
  CHECK_EQ(read_word(on_device(1)), 0);
}

CASE(a_contexts_event_covers_all_of_its_streams) {
  int* words = on_device(2);
  cudaEvent_t event = make_event();
  unsigned multiprocessors = 0;
  CUgreenCtx green = make_green(&multiprocessors);
  CUcontext primary = nullptr;
  CUstream late = make_stream();
  CUstream inside = nullptr;
  OK(cuCtxGetCurrent(&primary));
  OK(cuGreenCtxStreamCreate(&inside, green, CU_STREAM_NON_BLOCKING, 0));
  for (int round = 1; round <= 2; ++round) {
    Gate gate(late);
    store_late(words, 10 * round, 10, late);
    OK(cuCtxRecordEvent(primary, event));
    CHECK_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    OK(cuGreenCtxWaitEvent(green, event));
    add(words, 1, 1, inside);
    OK(cuGreenCtxRecordEvent(green, event));
    gate.open();
    OK(cuEventSynchronize(event));
    CHECK_EQ(read_word(words), 10 * round + 1);
  }
}

CASE(the_error_log_reaches_callbacks_and_dumps) {
  OK(cudaSetDevice(0));
  std::atomic<int> heard = 0;
  const auto count = [](void* counter, cudaLogLevel, char*, size_t size) {
    *static_cast<std::atomic<int>*>(counter) += size != 0 ? 1 : 0;
  };
  cudaLogsCallbackHandle callback = nullptr;
  cudaLogIterator iterator = 0;
  OK(cudaLogsRegisterCallback(count, &heard, &callback));
  OK(cudaLogsCurrent(&iterator, 0));
  const auto fail = [] { CHECK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, size_t{1} << 40) != CUDA_SUCCESS); };
  fail();
  CHECK(heard > 0);

  std::string lines(25600, 'x');
  size_t size = lines.size();
  OK(cudaLogsDumpToMemory(&iterator, lines.data(), &size, 0));
  CHECK(size == std::strlen(lines.c_str()) && lines.find("CUDA_ERROR_") < size);
  size = lines.size();
  OK(cudaLogsDumpToMemory(&iterator, lines.data(), &size, 0));
  CHECK_EQ(size, 0);

  OK(cudaLogsUnregisterCallback(callback));
  heard = 0;
  fail();
  CHECK_EQ(heard, 0);
  std::FILE* file = std::tmpfile();
  OK(cudaLogsDumpToFile(&iterator, ("/proc/self/fd/" + std::to_string(fileno(file))).c_str(), 0));
  CHECK(std::fread(lines.data(), 1, lines.size(), file) > 0);
  std::fclose(file);
}

CASE(a_launch_can_be_prepared_on_its_function) {
  int* words = on_device(24);
  CUfunction function = nullptr;
  OK(cudaGetFuncBySymbol(&function, reinterpret_cast<const void*>(scale_kernel)));
  OK(cuFuncSetBlockShape(function, 4, 1, 1));
  OK(cuFuncSetSharedSize(function, 0));
  OK(cuParamSetv(function, 0, &words, sizeof words));
  OK(cuParamSeti(function, 8, 100));
  OK(cuParamSetf(function, 12, 2));
  OK(cuParamSetSize(function, 16));
  OK(cuLaunchGrid(function, 3, 2));
  OK(cuParamSeti(function, 8, 500));
  OK(cuLaunch(function));
  const std::vector<int> seen = read_back(words, 24);
  for (int i = 0; i < 24; ++i) CHECK_EQ(seen[i], (i < 4 ? 500 : 100) + 2 * i);
}

CASE(a_context_ends_with_its_last_detach) {
  OK(cuInit(0));
  CUresult (*create)(CUcontext*, CUexecAffinityParam*, int, unsigned, CUdevice) = nullptr;
  OK(cuGetProcAddress("cuCtxCreate", reinterpret_cast<void**>(&create), 11040, 0, nullptr));
  CUcontext context = nullptr;
  CUcontext attached = nullptr;
  OK(create(&context, nullptr, 0, 0, 0));
  OK(cuCtxAttach(&attached, 0));
  CHECK(attached == context);
  OK(cuCtxDetach(context));
  OK(cuCtxSynchronize());
  OK(cuCtxDetach(context));
  OK(cuCtxGetCurrent(&context));
  CHECK(context == nullptr);

  CUdevprop properties{};
  int most = 0;
  OK(cuDeviceGetProperties(&properties, 0));
  OK(cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 0));
  CHECK(properties.SIMDWidth == 32 && properties.maxGridSize[1] == most);
}
