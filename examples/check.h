#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

// Ends the program if a CUDA call fails.
#define CHECK(call)                                                                                   \
  do {                                                                                                \
    if (const cudaError_t status = (call); status != cudaSuccess) {                                   \
      std::fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #call, cudaGetErrorString(status)); \
      std::exit(EXIT_FAILURE);                                                                        \
    }                                                                                                 \
  } while (false)

inline std::string device_name(int device = 0) {
  cudaDeviceProp properties{};
  CHECK(cudaGetDeviceProperties(&properties, device));
  return properties.name;
}

// Memory on the current device. If there is too little, the exception says so and gives `remedy`.
template <class T>
T* device_array(size_t count, const std::string& remedy) {
  T* array = nullptr;
  const cudaError_t allocation = cudaMalloc(&array, count * sizeof(T));
  if (allocation == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    CHECK(cudaMemGetInfo(&free, &total));
    throw std::runtime_error(
        "too little GPU memory: an array needs " + std::to_string(((count * sizeof(T) - 1) >> 20) + 1) + " MiB, and " +
        std::to_string(free >> 20) + " of " + std::to_string(total >> 20) + " MiB are free; " + remedy);
  }
  CHECK(allocation);
  return array;
}

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
