#include <sys/wait.h>

#include <cstdlib>
#include <thread>

#include "tests/emulator/fixture.h"

namespace fargpu::emulator {
namespace {

using Context = Emulator;

// cuInit reads the environment once, so these cases each need a new process.
void expect_in_new_process(bool (*body)(), const char* message) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::_Exit(body() ? 0 : 1), testing::ExitedWithCode(0), message);
}

TEST(Start, NothingWorksBeforeInit) {
  expect_in_new_process([] { return cuCtxSynchronize() == CUDA_ERROR_NOT_INITIALIZED; }, "");
}

TEST(Start, ABadDeviceCountIsNamed) {
  const auto body = [] {
    ::setenv("FARGPU_EMULATOR_DEVICES", "two", 1);
    return cuInit(0) == CUDA_ERROR_INVALID_VALUE;
  };
  expect_in_new_process(body, "FARGPU_EMULATOR_DEVICES is 'two'; set it to");
}

TEST(Start, IdleModeSkipsKernelsAndLargeCopies) {
  const auto body = [] {
    ::setenv("FARGPU_EMULATOR_IDLE", "1", 1);
    CUcontext context = nullptr;
    CUmodule module = nullptr;
    CUfunction add = nullptr;
    CUdeviceptr block = 0;
    std::vector<int> large(kMiB, 9);
    int value = 5;
    void* parameters[] = {&block, &value};
    ok(cuInit(0));
    ok(cuCtxCreate(&context, nullptr, 0, 0));
    ok(cuModuleLoadData(&module, kPtx));
    ok(cuModuleGetFunction(&add, module, "add"));
    ok(cuMemAlloc(&block, kMiB));
    ok(cuMemcpyHtoDAsync(block, &value, sizeof value, nullptr));
    ok(cuMemcpyHtoDAsync(block, large.data(), kMiB, nullptr));
    ok(cuLaunchKernel(add, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters, nullptr));
    ok(cuStreamQuery(nullptr));
    ok(cuMemcpyDtoH(large.data(), block, sizeof value));
    return large[0] == 5 && !testing::Test::HasFailure();
  };
  expect_in_new_process(body, "");
}

TEST_F(Context, DevicesDescribeThemselves) {
  int value = 0;
  ok(cuDeviceGetCount(&value));
  EXPECT_EQ(value, 2);
  char words[64];
  ok(cuDeviceGetName(words, sizeof words, 1));
  EXPECT_STREQ(words, "fargpu emulated GPU");
  ok(cuDeviceGetName(words, 4, 1));
  EXPECT_STREQ(words, "far");
  ok(cuDeviceGetPCIBusId(words, sizeof words, 1));
  for (const char* address : {static_cast<const char*>(words), "02:00.0", "0:2:0"}) {
    value = -1;
    ok(cuDeviceGetByPCIBusId(&value, address));
    EXPECT_EQ(value, 1) << address;
  }
  expect(cuDeviceGetByPCIBusId(&value, "0000:77:00.0"), CUDA_ERROR_INVALID_DEVICE);
  expect(cuDeviceGetByPCIBusId(&value, "02:"), CUDA_ERROR_INVALID_VALUE);
  ok(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  EXPECT_EQ(value, 9);
  ok(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0));
  EXPECT_EQ(value, 0);
  expect(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_MAX, 0), CUDA_ERROR_INVALID_VALUE);
  expect(cuDeviceGetAttribute(nullptr, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0), CUDA_ERROR_INVALID_VALUE);
  expect(cuDeviceGet(&value, 2), CUDA_ERROR_INVALID_DEVICE);
}

TEST_F(Context, EachThreadHasAStack) {
  CUcontext second = nullptr;
  CUcontext seen = nullptr;
  CUdevice device = 0;
  expect(cuCtxCreate(&second, nullptr, CU_CTX_SCHED_SPIN | CU_CTX_SCHED_YIELD, 1), CUDA_ERROR_INVALID_VALUE);
  ok(cuCtxCreate(&second, nullptr, 0, 1));
  ok(cuCtxGetDevice(&device));
  EXPECT_EQ(device, 1);
  std::thread([&] {
    expect(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
    ok(cuCtxSetCurrent(second));
    ok(cuCtxDestroy(second));
  }).join();
  expect(cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  ok(cuCtxPopCurrent(nullptr));
  ok(cuCtxGetCurrent(&seen));
  EXPECT_EQ(seen, context_);
  expect(cuCtxPushCurrent(second), CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(Context, AResetFreesEverythingAndKeepsTheHandle) {
  const size_t before = free_memory();
  CUlibrary library = nullptr;
  CUcontext primary = nullptr;
  ok(cuLibraryLoadData(&library, kPtx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  ok(cuDevicePrimaryCtxRetain(&primary, 0));
  ok(cuCtxSetCurrent(primary));
  CUdeviceptr counter = 0;
  ok(cuLibraryGetGlobal(&counter, nullptr, library, "counter"));
  ok(cuMemsetD32(counter, 100, 1));
  device_bytes(kGiB);
  CUstream stream = new_stream();

  ok(cuDevicePrimaryCtxReset(0));
  expect(cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  CUcontext again = nullptr;
  ok(cuDevicePrimaryCtxRetain(&again, 0));
  EXPECT_EQ(again, primary);
  EXPECT_EQ(free_memory(), before);
  expect(cuStreamQuery(stream), CUDA_ERROR_INVALID_HANDLE);
  ok(cuLibraryGetGlobal(&counter, nullptr, library, "counter"));
  EXPECT_EQ(read(counter), 7);

  unsigned flags = 0;
  int active = 0;
  for (const int expected : {1, 0}) {
    ok(cuDevicePrimaryCtxRelease(0));
    ok(cuDevicePrimaryCtxGetState(0, &flags, &active));
    EXPECT_EQ(active, expected);
  }
  expect(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
  ok(cuLibraryUnload(library));
}

TEST_F(Context, AFaultStaysAndCancelsLaterWork) {
  int* seen = pinned_ints(3);
  const Gate never_opened(new_stream());
  Gate gate(stream_);
  ok(add(64, 1, stream_));
  ok(add(address_of(seen), 1, stream_));
  ok(cuLaunchHostFunc(stream_, [](void* out) { *static_cast<int*>(out) = 1; }, seen + 1));
  const auto keep_status = [](CUstream, CUresult status, void* out) { *static_cast<int*>(out) = status; };
  ok(cuStreamAddCallback(stream_, keep_status, seen + 2, 0));
  gate.open();
  expect(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(std::vector(seen, seen + 3), (std::vector<int>{0, 0, CUDA_ERROR_ILLEGAL_ADDRESS}));
  expect(cuMemAlloc(&word_, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
  expect(cuStreamQuery(nullptr), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Context, DestroyingItFinishesWorkButEndsWaits) {
  CUevent event = new_event();
  const Gate closed(stream_);
  ok(cuEventRecord(event, stream_));
  int* seen = pinned_ints(2);

  CUcontext other = nullptr;
  ok(cuCtxCreate(&other, nullptr, 0, 1));
  ok(cuMemsetD32Async(address_of(seen), 1, 1, nullptr));
  ok(cuStreamWaitEvent(nullptr, event, 0));
  ok(cuStreamWaitValue32(nullptr, address_of(seen + 1), 1, CU_STREAM_WAIT_VALUE_EQ));
  ok(cuMemsetD32Async(address_of(seen), 2, 1, nullptr));
  ok(cuCtxDestroy(other));
  EXPECT_EQ(seen[0], 1);
}

TEST_F(Context, KernelsReachAnotherDeviceOnlyWithPeerAccess) {
  CUcontext peer = nullptr;
  ok(cuCtxCreate(&peer, nullptr, 0, 1));
  const CUdeviceptr far = device_bytes(4);
  ok(cuCtxPopCurrent(nullptr));
  expect(cuCtxDisablePeerAccess(peer), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  ok(cuCtxEnablePeerAccess(peer, 0));
  expect(cuCtxEnablePeerAccess(peer, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  ok(add(far, 5));
  ok(cuMemcpyPeer(word_, context_, far, peer, 4));
  EXPECT_EQ(read(word_), 5);
  ok(add(far, 1, stream_));
  const CUDA_MEMCPY3D_PEER box{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = far,
                               .srcContext = peer,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = word_,
                               .dstContext = context_,
                               .WidthInBytes = 4,
                               .Height = 1,
                               .Depth = 1};
  ok(cuMemcpy3DPeer(&box));
  EXPECT_EQ(read(word_), 6);
  ok(cuCtxDisablePeerAccess(peer));
  ok(add(far, 5));
  expect(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  ok(cuCtxSynchronize_v2(peer));
  ok(cuCtxDestroy(peer));
}

TEST_F(Context, TheHeapLimitBoundsAKernelsMalloc) {
  ok(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, kMiB));
  auto* block = reinterpret_cast<CUdeviceptr*>(pinned_ints(2));
  size_t size = kMiB;
  ok(launch(function_of(module_, "grab"), {&block, &size}));
  ok(cuCtxSynchronize());
  ok(add(*block, 1));
  expect(cuMemFree(*block), CUDA_ERROR_INVALID_VALUE);
  ok(launch(function_of(module_, "grab"), {&block, &size}));
  ok(cuCtxSynchronize());
  EXPECT_EQ(*block, 0U);
}

TEST_F(Context, AForkedChildIsRefused) {
  const pid_t child = ::fork();
  if (child == 0) std::_Exit(cuCtxSynchronize());
  int status = 0;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED);
}

}  // namespace
}  // namespace fargpu::emulator
