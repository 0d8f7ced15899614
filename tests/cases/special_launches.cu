// Launches with attributes, and operations on words in a stream.
#define CUDA_ENABLE_DEPRECATED
#include <cooperative_groups.h>
#include <cuda.h>

#include <thread>

#include "tests/cases/case.h"

namespace {

namespace cg = cooperative_groups;

// Each block reads what the next one wrote.
__global__ void rotate_through_grid(int* words, int* seen) {
  words[blockIdx.x] = blockIdx.x + 1;
  cg::this_grid().sync();
  seen[blockIdx.x] = words[(blockIdx.x + 1) % gridDim.x];
}

__device__ void rotate_through_cluster(int* seen) {
#if __CUDA_ARCH__ >= 900
  __shared__ int word;
  const cg::cluster_group cluster = cg::this_cluster();
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  word = block;
  cluster.sync();
  seen[block] = *cluster.map_shared_rank(&word, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
#endif
}

#if __CUDA_ARCH__ >= 900
#define IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define IN_PAIRS
#endif

__global__ void in_any_cluster(int* seen) { rotate_through_cluster(seen); }
__global__ void IN_PAIRS in_pairs(int* seen) { rotate_through_cluster(seen); }

__global__ void follow_and_double(int* word) {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  *word = *word * 2 + 1;
  __threadfence();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

bool is_hopper_or_later() {
  int clusters = 0;
  OK(cudaDeviceGetAttribute(&clusters, cudaDevAttrClusterLaunch, 0));
  return clusters != 0;
}

CUdeviceptr word_at(const volatile void* word) { return reinterpret_cast<CUdeviceptr>(word); }

}  // namespace

CASE(a_cooperative_grid_meets_at_its_barrier) {
  int* words = on_device(5);
  int* seen = on_device(5);
  void* arguments[] = {&words, &seen};
  for (int launch = 0; launch < 2; ++launch) OK(cudaLaunchCooperativeKernel(rotate_through_grid, 5, 40, arguments));
  CHECK(read_back(seen, 5) == std::vector<int>({2, 3, 4, 5, 1}));
  CHECK_EQ(cudaLaunchCooperativeKernel(rotate_through_grid, 1 << 20, 40, arguments),
           cudaErrorCooperativeLaunchTooLarge);
}

CASE(a_cooperative_launch_spans_devices) {
  int count = 0;
  int supported = 0;
  OK(cudaGetDeviceCount(&count));
  OK(cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_COOPERATIVE_MULTI_DEVICE_LAUNCH, 0));
  if (supported == 0 || count < 2) return;
  int* words[2];
  int* seen[2];
  void* arguments[2][2] = {{words, seen}, {words + 1, seen + 1}};
  CUDA_LAUNCH_PARAMS launches[2];
  for (int device = 0; device < 2; ++device) {
    OK(cudaSetDevice(device));
    words[device] = on_device(3);
    seen[device] = on_device(3);
    launches[device] = {nullptr, 3, 1, 1, 1, 1, 1, 0, make_stream(), arguments[device]};
    OK(cudaGetFuncBySymbol(&launches[device].function, reinterpret_cast<void*>(rotate_through_grid)));
  }
  OK(cuLaunchCooperativeKernelMultiDevice(launches, 2, 0));
  for (int device = 0; device < 2; ++device) {
    OK(cudaStreamSynchronize(launches[device].hStream));
    CHECK(read_back(seen[device], 3) == std::vector<int>({2, 3, 1}));
  }
}

CASE(blocks_of_a_cluster_share_memory) {
  if (!is_hopper_or_later()) return;
  int* seen = on_device(8);
  in_pairs<<<4, 33>>>(seen);
  CHECK(read_back(seen, 4) == std::vector<int>({1, 0, 3, 2}));
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 2, 1};
  cudaLaunchConfig_t config = {dim3(4, 2), 33, 0, nullptr, &cluster, 1};
  for (int launch = 0; launch < 2; ++launch) OK(cudaLaunchKernelEx(&config, in_any_cluster, seen));
  CHECK(read_back(seen, 8) == std::vector<int>({1, 4, 3, 6, 5, 0, 7, 2}));
  int largest = 0;
  OK(cudaOccupancyMaxPotentialClusterSize(&largest, in_any_cluster, &config));
  CHECK(largest >= 4);
  config.gridDim.x = 3;
  CHECK_EQ(cudaLaunchKernelEx(&config, in_any_cluster, seen), cudaErrorInvalidClusterSize);
}

CASE(launch_attributes_order_streams_and_name_nodes) {
  if (!is_hopper_or_later()) return;
  int* word = on_device(1);
  cudaStream_t first = make_stream();
  cudaStream_t second = make_stream();
  cudaEvent_t event = make_event(cudaEventDisableTiming);
  store_late(word, 3, 20, first);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeProgrammaticEvent}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.programmaticEvent = {event};
  cudaLaunchConfig_t config = {1, 1, 0, first, attributes, 2};
  OK(cudaLaunchKernelEx(&config, follow_and_double, word));
  OK(cudaStreamWaitEvent(second, event));
  follow_and_double<<<1, 1, 0, second>>>(word);
  OK(cudaStreamSynchronize(second));
  CHECK_EQ(read_word(word), 15);

  attributes[0] = {cudaLaunchAttributeDeviceUpdatableKernelNode};
  attributes[0].val.deviceUpdatableKernelNode.deviceUpdatable = 1;
  config.numAttrs = 1;
  cudaGraph_t graph = nullptr;
  OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  OK(cudaLaunchKernelEx(&config, follow_and_double, word));
  OK(cudaStreamEndCapture(first, &graph));
  CHECK(attributes[0].val.deviceUpdatableKernelNode.devNode != nullptr);
}

CASE(another_thread_releases_a_wait_on_device_memory) {
  int* device = on_device(4);
  int* host = pinned(1);
  cudaStream_t stream = make_stream();
  CUstreamBatchMemOpParams batch[2] = {};
  batch[0].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, word_at(device), {4}, CU_STREAM_WAIT_VALUE_AND};
  batch[1].writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, word_at(device + 2)};
  batch[1].writeValue.value64 = 0x200000001;
  OK(cuStreamBatchMemOp(stream, 2, batch, 0));
  OK(cudaMemcpyAsync(device + 1, host, 4, kUp, stream));
  CHECK_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  std::thread releaser([&] {
    *host = 6;
    OK(cudaMemcpy(device, host, 4, kUp));
  });
  OK(cudaStreamSynchronize(stream));
  releaser.join();
  CHECK(read_back(device, 4) == std::vector<int>({6, 6, 1, 2}));
  CHECK_EQ(cuStreamWaitValue32(stream, word_at(device) + 1, 0, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cudaStreamSynchronize(stream));
}

CASE(the_cpu_and_a_stream_take_turns_through_pinned_flags) {
  constexpr int kWords = 100000;
  int* device = on_device(kWords);
  int* data = pinned(kWords);
  volatile int* flags = pinned(2);
  cudaStream_t stream = make_stream();
  for (int turn = 1; turn <= 3; ++turn) {
    OK(cuStreamWaitValue32(stream, word_at(flags), turn, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cudaMemcpyAsync(device, data, kWords * 4, kUp, stream));
    add(device + kWords - 1, 1, 1, stream);
    OK(cudaMemcpyAsync(data, device, kWords * 4, kDown, stream));
    OK(cuStreamWriteValue32(stream, word_at(flags + 1), turn, 0));
  }
  for (int turn = 1; turn <= 3; ++turn) {
    data[kWords - 1] = 10 * turn;
    __atomic_store_n(flags, turn, __ATOMIC_RELEASE);
    while (__atomic_load_n(flags + 1, __ATOMIC_ACQUIRE) != turn) std::this_thread::yield();
    CHECK_EQ(data[kWords - 1], 10 * turn + 1);
  }
  OK(cudaStreamSynchronize(stream));
}
