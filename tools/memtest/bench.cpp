#include "tools/memtest/bench.h"

#include <algorithm>
#include <array>

#include "common/bytes.h"
#include "common/error.h"
#include "protocol/status.h"

namespace fargpu::tools::memtest {
namespace {

constexpr uint64_t kLineBytes = kWordsInLine * sizeof(uint32_t);
constexpr unsigned kThreadsInBlock = 256;
// Enough resident threads to use all of the memory's bandwidth.
constexpr uint64_t kBlocksPerMultiprocessor = 8;
// The driver reports as free a little that no one allocation can have.
constexpr uint64_t kMargin = 128 * kMiB;

constexpr const char* kKernels =
#include "memtest_kernels.inc"
    ;

}  // namespace

void must(CUresult status, std::string_view step) {
  if (status != CUDA_SUCCESS) throw Error(text("cannot {} ({})", step, protocol::describe(status)));
}

Bench::Bench(CUdevice device, uint64_t bytes) {
  int multiprocessors = 0;
  must(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device), "describe the GPU");
  most_blocks_ = kBlocksPerMultiprocessor * multiprocessors;
  must(cuModuleLoadData(&module_, kKernels), "load the test's kernels");
  must(cuMemAlloc(&faults_, sizeof(Faults)), "allocate GPU memory");
  must(cuMemsetD8(faults_, 0, sizeof(Faults)), "clear GPU memory");

  size_t free = 0;
  size_t total = 0;
  must(cuMemGetInfo(&free, &total), "ask how much GPU memory is free");
  if (bytes == 0) bytes = std::max(free - std::min(free / 2, kMargin), 2 * kLineBytes);
  all_.lines = bytes / (2 * kLineBytes) * 2;
  CUdeviceptr address = 0;
  const CUresult status = cuMemAlloc(&address, this->bytes());
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    throw Error(text("cannot allocate {} MiB where {} MiB is free; give a lower --size", bytes / kMiB, free / kMiB));
  }
  must(status, "allocate GPU memory");
  all_.address = address;
}

uint64_t Bench::bytes() const { return all_.lines * kLineBytes; }

Span Bench::half(unsigned which) const { return {all_.address + which * bytes() / 2, all_.lines / 2}; }

template <class... Rest>
void Bench::launch(const char* kernel, Span span, Rest... rest) const {
  CUfunction function = nullptr;
  must(cuModuleGetFunction(&function, module_, kernel), "load the test's kernels");
  const auto blocks = static_cast<unsigned>(std::min(most_blocks_, (span.lines - 1) / kThreadsInBlock + 1));
  std::array<void*, 1 + sizeof...(rest)> parameters{&span, &rest...};
  must(cuLaunchKernel(function, blocks, 1, 1, kThreadsInBlock, 1, 1, 0, nullptr, parameters.data(), nullptr),
       "launch a kernel");
}

void Bench::fill(Span span, Pattern pattern, Selection selection) const { launch("fill", span, pattern, selection); }

void Bench::check(Span span, Pattern pattern, Selection selection) const {
  launch("check", span, pattern, selection, faults_);
}

void Bench::invert(Pattern pattern, bool downwards) const {
  launch("invert", all_, pattern, downwards ? 1 : 0, faults_);
}

void Bench::move(Span source, Span target) const { launch("move", source, target.address); }

// An error that ECC cannot correct ends here, as CUDA_ERROR_ECC_UNCORRECTABLE.
void Bench::wait() const { must(cuCtxSynchronize(), "finish a pattern"); }

Faults Bench::take_faults() const {
  wait();
  Faults faults{};
  must(cuMemcpyDtoH(&faults, faults_, sizeof faults), "read the results");
  must(cuMemsetD8(faults_, 0, sizeof faults), "clear the results");
  return faults;
}

}  // namespace fargpu::tools::memtest
