// Scenes for tests/session/shared_memory_test.cpp.
#include <alloca.h>

#include <cstring>

#include "tests/cases/case.h"

namespace {

constexpr size_t kSceneWords = 1 << 20;

__global__ void store_behind(int** pointers) { **pointers = 5; }

struct PointerTable {
  int* slots[100];
};
__global__ void count_in_first(PointerTable table) { ++*table.slots[0]; }

}  // namespace

// As a framework's data loader does: it fills pinned memory, asks what it is, and copies from it.
CASE(steps_beside_pinned_memory) {
  int* device = on_device(1);
  int* host = pinned(kSceneWords);
  for (int step = 1; step <= std::atoi(std::getenv("STEPS")); ++step) {
    cudaPointerAttributes attributes;
    std::memset(host, step, kSceneWords * sizeof(int));
    OK(cudaPointerGetAttributes(&attributes, host));
    OK(cudaMemcpyAsync(device, host, 4, kUp));
    add(device, 1, 1);
    CHECK_EQ(read_word(device), host[0] + 1);
  }
}

// A slot that the kernel does not use still holds the address of a copy's buffer.
CASE(steps_with_a_leftover_address) {
  int* device = on_device(1);
  int* host = pinned(kSceneWords);
  OK(cudaMemcpy(on_device(kSceneWords), host, kSceneWords * sizeof(int), kUp));
  for (int step = 1; step <= std::atoi(std::getenv("STEPS")); ++step) {
    std::memset(host, step, kSceneWords * sizeof(int));
    count_in_first<<<1, 1>>>({{device, host}});
    CHECK_EQ(read_word(device), step);
  }
}

// Three large blocks: one never copied, one announced, and one whose address looks like a leftover.
CASE(touch_pinned_memory_through_a_table) {
  int* blocks[] = {pinned(kSceneWords), pinned(kSceneWords), pinned(kSceneWords)};
  int* device = on_device(kSceneWords);
  for (int* block : {blocks[1], blocks[2]}) OK(cudaMemcpy(device, block, kSceneWords * sizeof(int), kUp));
  OK(cudaHostGetDevicePointer(&blocks[1], blocks[1], 0));
  for (int* block : blocks) {
    count_in_first<<<1, 1>>>({{block}});
    const cudaError_t status = cudaDeviceSynchronize();
    std::printf("%s %d\n", cudaGetErrorName(status), *block);
  }
}

CASE(steps_on_a_word_of_managed_memory) {
  int* words = nullptr;
  OK(cudaMallocManaged(&words, kSceneWords * sizeof(int)));
  std::memset(words, 1, kSceneWords * sizeof(int));
  for (int step = 1; step <= std::atoi(std::getenv("STEPS")); ++step) {
    words[777] = step;
    for (int launch = 0; launch < 5; ++launch) add(words + 777, 1, 1);
    OK(cudaDeviceSynchronize());
    CHECK_EQ(words[777], step + 5);
  }
}

// The address travels in an upload that is too long to be searched.
CASE(touch_pinned_memory_unannounced) {
  int* word = pinned(1);
  const std::vector<int*> pointers(20000, word);
  int* table = on_device(2 * pointers.size());
  OK(cudaMemcpy(table, pointers.data(), pointers.size() * sizeof word, kUp));
  store_behind<<<1, 1>>>(reinterpret_cast<int**>(table));
  const cudaError_t status = cudaDeviceSynchronize();
  std::printf("%s %d\n", cudaGetErrorName(status), *word);
}

// Without address randomisation, the worker's own stack is where this one is.
CASE(register_the_stack) {
  // A sanitizer may keep an array elsewhere.
  int* words = static_cast<int*>(alloca(2 * sizeof(int)));
  words[0] = words[1] = 1;
  int* on_gpu = nullptr;
  OK(cudaHostRegister(words, 2 * sizeof(int), cudaHostRegisterMapped));
  OK(cudaHostGetDevicePointer(&on_gpu, words, 0));
  add(on_gpu + 1, 1, 2);
  CHECK_EQ(read_word(on_gpu + 1), 3);
  CHECK(words[0] == 1 && words[1] == 3);
  words[0] = 8;
  CHECK_EQ(read_word(on_gpu), 8);
  OK(cudaHostUnregister(words));
  std::puts(on_gpu == words ? "in place" : "moved");
}
