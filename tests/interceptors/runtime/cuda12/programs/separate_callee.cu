__device__ int base;

static __device__ int own = 20;

__device__ int scaled(int value) { return 2 * value + own; }
