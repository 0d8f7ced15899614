// y = A x, with the rows of A split between the CPU and the GPUs. Each element is used once, so a GPU spends its time
// on getting them.

#include "examples/split/study.h"
#include "examples/warp_sum.h"

constexpr int kBlock = 128;

// A warp takes a row.
__global__ void multiply(Rows rows, size_t columns, const double* __restrict__ x, double* y) {
  const size_t row = (size_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  if (row >= rows.end - rows.first) return;
  double sum = 0;
  for (size_t i = threadIdx.x % 32; i < columns; i += 32) sum += rows.data[row * columns + i] * x[i];
  add_warp_sum(y + rows.first + row, sum);
}

void on_gpu(Rows rows, size_t columns, const double* x, double* y, cudaStream_t stream) {
  multiply<<<((rows.end - rows.first) * 32 + kBlock - 1) / kBlock, kBlock, 0, stream>>>(rows, columns, x, y);
}

// Independent sums keep up with memory, where one sum would wait for each addition.
void on_cpu(Rows rows, size_t columns, const double* x, double* y) {
  constexpr size_t kLanes = 8;
  const double* a = rows.data;
  for (size_t row = rows.first; row < rows.end; ++row, a += columns) {
    double lanes[kLanes] = {};
    size_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * x[i + lane];
    }
    for (; i < columns; ++i) lanes[0] += a[i] * x[i];
    for (const double sum : lanes) y[row] += sum;
  }
}

Study make_study(const Options& options) {
  const size_t rows = options.count("--rows", 1, 1 << 28);
  const size_t columns = options.count("--columns", 1, 1 << 24);
  Study study{{rows, columns, columns, kSumForEachRow, 1, on_cpu, on_gpu}, 2.0 * columns};
  study.fill = [=](double* a) {
    for (size_t cell = 0; cell < rows * columns; ++cell) a[cell] = noise(cell);
  };
  study.start = [=](const double*) {
    Numbers x(columns);
    for (size_t i = 0; i < columns; ++i) x[i] = noise(rows * columns + i);
    return x;
  };
  study.update = [](const Numbers& y) { return y; };
  study.plain = [=](const double* a, const Numbers& x) {
    Numbers y(rows);
    for (size_t cell = 0; cell < rows * columns; ++cell) y[cell / columns] += a[cell] * x[cell % columns];
    return y;
  };
  return study;
}

int main(int argc, char** argv) {
  return run_study("gemv", argc, argv, {{"--rows", "500", "Of the matrix"}, {"--columns", "500", "Of the matrix"}},
                   make_study);
}
