// Loops that free memory and allocate it again.
#include <cuda.h>

#include <thread>

#include "tests/cases/case.h"

namespace {

constexpr size_t kBlockBytes = 4 << 20;

int* new_block(size_t bytes = kBlockBytes) {
  int* block = nullptr;
  OK(cudaMalloc(&block, bytes));
  return block;
}

// The last of several that were each allocated right after a free.
int* block_of_a_loop() {
  for (int round = 0; round < 4; ++round) OK(cudaFree(new_block()));
  return new_block();
}

template <class T>
T attribute_of(const void* block, CUpointer_attribute attribute) {
  T value{};
  OK(cuPointerGetAttribute(&value, attribute, reinterpret_cast<CUdeviceptr>(block)));
  return value;
}

}  // namespace

CASE(a_loops_free_waits_for_its_kernels) {
  int* host = pinned(1);
  cudaStream_t stream = make_stream();
  for (int round = 1; round <= 4; ++round) {
    int* block = new_block();
    store_late(block, round, 20, stream);
    OK(cudaMemcpyAsync(host, block, sizeof(int), kDown, stream));
    OK(cudaFree(block));
    CHECK_EQ(*host, round);
  }
}

CASE(a_loops_freed_block_is_gone) {
  int* block = block_of_a_loop();
  OK(cudaFree(block));
  CHECK_EQ(cudaFree(block), cudaErrorInvalidValue);
  CHECK_EQ(cudaMemset(block, 0, 4), cudaErrorInvalidValue);
}

CASE(a_loops_next_block_is_a_new_one) {
  int* block = block_of_a_loop();
  const auto id = attribute_of<unsigned long long>(block, CU_POINTER_ATTRIBUTE_BUFFER_ID);
  OK(cudaFree(block));
  block = new_block();
  CHECK(attribute_of<unsigned long long>(block, CU_POINTER_ATTRIBUTE_BUFFER_ID) != id);
  const unsigned yes = 1;
  OK(cuPointerSetAttribute(&yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, reinterpret_cast<CUdeviceptr>(block)));
  OK(cudaFree(block));
  CHECK_EQ(attribute_of<unsigned>(new_block(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 0);
}

CASE(a_loops_blocks_end_with_their_context) {
  OK(cudaFree(block_of_a_loop()));
  OK(cudaDeviceReset());
  int* block = new_block();
  store_late(block, 7, 0);
  CHECK_EQ(read_word(block), 7);
}

CASE(loops_of_several_threads_share_no_block) {
  std::vector<std::thread> threads;
  for (int thread = 1; thread <= 3; ++thread) {
    threads.emplace_back([thread] {
      for (int round = 0; round < 100; ++round) {
        int* block = new_block(4096);
        const int mark = 1000 * thread + round;
        OK(cudaMemcpy(block, &mark, sizeof mark, kUp));
        add(block, 1, 1);
        CHECK_EQ(read_word(block), mark + 1);
        OK(cudaFree(block));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  OK(cudaFree(new_block(4096)));
}
