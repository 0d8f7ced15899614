// With separate_callee.cu, a program of two -rdc files.
#include <cstdio>

extern __device__ int base;
__device__ int scaled(int value);

static __device__ int own = 100;

__global__ void combine(int* result) { *result = scaled(base) + own; }

int main() {
  int* result = nullptr;
  int value = 4;
  cudaMalloc(&result, sizeof value);
  cudaMemcpyToSymbol(base, &value, sizeof value);
  combine<<<1, 1>>>(result);
  cudaMemcpy(&value, result, sizeof value, cudaMemcpyDeviceToHost);
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) std::printf("%d\n", value);
  if (error != cudaSuccess) std::puts(cudaGetErrorName(error));
}
