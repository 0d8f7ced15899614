// cuFFT's transforms of one to three dimensions. Only the factors of two in a size are fast.
#include <cufftXt.h>

#include <algorithm>
#include <array>
#include <complex>
#include <map>
#include <mutex>
#include <numbers>
#include <vector>

#include "emulator/libraries/work.h"

namespace fargpu::emulator::libraries {
namespace {

// A transform of fewer dimensions has leading sizes of 1.
using Sizes = std::array<int64_t, 3>;
using Complex = std::complex<double>;

int64_t volume(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }
Sizes position(int64_t index, const Sizes& sizes) {
  return {index / sizes[2] / sizes[1], index / sizes[2] % sizes[1], index % sizes[2]};
}

struct Layout {
  int64_t offset(int64_t batch, const Sizes& at) const {
    return batch * distance + ((at[0] * embed[1] + at[1]) * embed[2] + at[2]) * stride;
  }

  bool real = false;
  Sizes stored{};  // Of the complex side of a real transform, the redundant half is left out.
  Sizes embed{};
  int64_t stride = 1;
  int64_t distance = 0;
};

struct Plan {
  bool made = false;
  cufftType type = CUFFT_C2C;
  Sizes sizes{};
  int batches = 0;
  bool packed = true;
  Layout input;
  Layout output;
  cudaStream_t stream = nullptr;
};

// Halves the size while it is even, and takes the rest by the definition. `roots` are those of the whole line.
void transform_line(const Complex* in, int64_t step, Complex* out, int64_t size, const Complex* roots, int64_t turn) {
  if (size % 2 != 0) {
    for (int64_t k = 0; k < size; ++k) {
      out[k] = in[0];
      for (int64_t i = 1; i < size; ++i) out[k] += in[i * step] * roots[i * k % size * turn];
    }
    return;
  }
  const int64_t half = size / 2;
  transform_line(in, 2 * step, out, half, roots, 2 * turn);
  transform_line(in + step, 2 * step, out + half, half, roots, 2 * turn);
  for (int64_t k = 0; k < half; ++k) {
    const Complex odd = out[half + k] * roots[k * turn];
    out[half + k] = out[k] - odd;
    out[k] += odd;
  }
}

std::vector<Complex> roots_of_unity(int64_t size, int direction) {
  std::vector<Complex> roots(size);
  for (int64_t i = 0; i < size; ++i) {
    roots[i] = std::polar(1.0, direction * 2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(size));
  }
  return roots;
}

void transform_axis(std::vector<Complex>& values, const std::vector<Complex>& roots, int64_t step) {
  const int64_t size = std::ssize(roots);
  if (size == 1) return;
  std::vector<Complex> line(size);
  for (int64_t index = 0; index < std::ssize(values) / size; ++index) {
    Complex* first = &values[index / step * step * size + index % step];
    transform_line(first, step, line.data(), size, roots.data(), 1);
    for (int64_t i = 0; i < size; ++i) first[i * step] = line[i];
  }
}

template <class Real>
void transform(const Plan& plan, const Real* input, Real* output, int direction) {
  const Sizes& sizes = plan.sizes;
  std::vector<Complex> values(volume(sizes));
  const std::array roots{roots_of_unity(sizes[0], direction), roots_of_unity(sizes[1], direction),
                         roots_of_unity(sizes[2], direction)};
  for (int batch = 0; batch < plan.batches; ++batch) {
    for (int64_t index = 0; index < volume(sizes); ++index) {
      Sizes at = position(index, sizes);
      const bool mirrored = at[2] >= plan.input.stored[2];
      for (size_t axis = 0; mirrored && axis < at.size(); ++axis) at[axis] = (sizes[axis] - at[axis]) % sizes[axis];
      const int64_t from = plan.input.offset(batch, at);
      values[index] = plan.input.real ? Complex(input[from]) : Complex(input[2 * from], input[2 * from + 1]);
      if (mirrored) values[index] = std::conj(values[index]);
    }
    transform_axis(values, roots[2], 1);
    transform_axis(values, roots[1], sizes[2]);
    transform_axis(values, roots[0], sizes[1] * sizes[2]);
    for (int64_t index = 0; index < volume(sizes); ++index) {
      const Sizes at = position(index, sizes);
      if (at[2] >= plan.output.stored[2]) continue;
      const int64_t to = plan.output.offset(batch, at);
      output[plan.output.real ? to : 2 * to] = static_cast<Real>(values[index].real());
      if (!plan.output.real) output[2 * to + 1] = static_cast<Real>(values[index].imag());
    }
  }
}

std::mutex mutex;
auto& plans = *new std::map<cufftHandle, Plan>;

template <class Body>
cufftResult with_plan(cufftHandle handle, const Body& body) {
  const std::lock_guard lock(mutex);
  const auto found = plans.find(handle);
  return found == plans.end() ? CUFFT_INVALID_PLAN : body(found->second);
}

template <class Real>
cufftResult execute(cufftHandle handle, cufftType type, const void* input, void* output, int direction) {
  return with_plan(handle, [&](Plan plan) {
    if (!plan.made) return CUFFT_INVALID_PLAN;
    if (input == nullptr || output == nullptr || std::abs(direction) != 1) return CUFFT_INVALID_VALUE;
    if (plan.type != type) return CUFFT_EXEC_FAILED;
    for (Layout* side : {&plan.input, &plan.output}) {
      // In place, each real row is padded to the length of a complex one.
      if (!side->real || !plan.packed || input != output) continue;
      side->embed[2] = 2 * (plan.sizes[2] / 2 + 1);
      side->distance = volume(side->embed);
    }
    const auto body = [=] { transform(plan, static_cast<const Real*>(input), static_cast<Real*>(output), direction); };
    return enqueue(plan.stream, {input, output}, body) ? CUFFT_SUCCESS : CUFFT_EXEC_FAILED;
  });
}

Sizes sizes_of(int rank, const int* given) {
  Sizes sizes{1, 1, 1};
  std::copy_n(given, rank, sizes.end() - rank);
  return sizes;
}

Layout layout_of(const Plan& plan, bool real, bool halved, int rank, const int* embed, int stride, int distance) {
  Sizes stored = plan.sizes;
  if (halved) stored[2] = stored[2] / 2 + 1;
  return plan.packed ? Layout{real, stored, stored, 1, volume(stored)}
                     : Layout{real, stored, sizes_of(rank, embed), stride, distance};
}

}  // namespace

extern "C" {

cufftResult cufftGetVersion(int* version) {
  return version != nullptr ? (*version = CUFFT_VERSION, CUFFT_SUCCESS) : CUFFT_INVALID_VALUE;
}

cufftResult cufftCreate(cufftHandle* handle) {
  if (handle == nullptr) return CUFFT_INVALID_VALUE;
  const std::lock_guard lock(mutex);
  *handle = plans.empty() ? 1 : plans.rbegin()->first + 1;
  plans[*handle];
  return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(cufftHandle plan) {
  const std::lock_guard lock(mutex);
  return plans.erase(plan) != 0 ? CUFFT_SUCCESS : CUFFT_INVALID_PLAN;
}

cufftResult cufftMakePlanMany(cufftHandle plan, int rank, int* n, int* inembed, int istride, int idist, int* onembed,
                              int ostride, int odist, cufftType type, int batch, size_t* workSize) {
  const bool from_real = type == CUFFT_R2C || type == CUFFT_D2Z;
  const bool to_real = type == CUFFT_C2R || type == CUFFT_Z2D;
  if (!from_real && !to_real && type != CUFFT_C2C && type != CUFFT_Z2Z) return CUFFT_INVALID_TYPE;
  if (rank < 1 || rank > 3 || n == nullptr || workSize == nullptr) return CUFFT_INVALID_VALUE;
  if (batch < 1 || *std::min_element(n, n + rank) < 1) return CUFFT_INVALID_SIZE;
  *workSize = 0;
  return with_plan(plan, [&](Plan& made) {
    made = {true, type, sizes_of(rank, n), batch, inembed == nullptr || onembed == nullptr, {}, {}, made.stream};
    made.input = layout_of(made, from_real, to_real, rank, inembed, istride, idist);
    made.output = layout_of(made, to_real, from_real, rank, onembed, ostride, odist);
    return CUFFT_SUCCESS;
  });
}

cufftResult cufftMakePlan1d(cufftHandle plan, int nx, cufftType type, int batch, size_t* workSize) {
  return cufftMakePlanMany(plan, 1, &nx, nullptr, 0, 0, nullptr, 0, 0, type, batch, workSize);
}

// PyTorch's form, here for single-precision complex transforms only.
cufftResult cufftXtMakePlanMany(cufftHandle plan, int rank, long long* n, long long* inembed, long long istride,
                                long long idist, cudaDataType inputtype, long long* onembed, long long ostride,
                                long long odist, cudaDataType outputtype, long long batch, size_t* workSize,
                                cudaDataType /*executiontype*/) {
  if (inputtype != CUDA_C_32F || outputtype != CUDA_C_32F) return CUFFT_NOT_SUPPORTED;
  if (rank < 1 || rank > 3) return CUFFT_INVALID_VALUE;
  const auto narrow = [](long long value) { return static_cast<int>(value); };
  std::array<std::array<int, 3>, 3> copies{};
  const auto copy = [&](const long long* sizes, std::array<int, 3>& into) {
    return sizes == nullptr ? nullptr : (std::transform(sizes, sizes + rank, into.begin(), narrow), into.data());
  };
  return cufftMakePlanMany(plan, rank, copy(n, copies[0]), copy(inembed, copies[1]), narrow(istride), narrow(idist),
                           copy(onembed, copies[2]), narrow(ostride), narrow(odist), CUFFT_C2C, narrow(batch),
                           workSize);
}

cufftResult cufftPlanMany(cufftHandle* plan, int rank, int* n, int* inembed, int istride, int idist, int* onembed,
                          int ostride, int odist, cufftType type, int batch) {
  if (const cufftResult status = cufftCreate(plan); status != CUFFT_SUCCESS) return status;
  size_t size = 0;
  const cufftResult status =
      cufftMakePlanMany(*plan, rank, n, inembed, istride, idist, onembed, ostride, odist, type, batch, &size);
  if (status != CUFFT_SUCCESS) cufftDestroy(*plan);
  return status;
}

cufftResult cufftPlan1d(cufftHandle* plan, int nx, cufftType type, int batch) {
  return cufftPlanMany(plan, 1, &nx, nullptr, 0, 0, nullptr, 0, 0, type, batch);
}

cufftResult cufftPlan2d(cufftHandle* plan, int nx, int ny, cufftType type) {
  return cufftPlanMany(plan, 2, std::array{nx, ny}.data(), nullptr, 0, 0, nullptr, 0, 0, type, 1);
}

cufftResult cufftPlan3d(cufftHandle* plan, int nx, int ny, int nz, cufftType type) {
  return cufftPlanMany(plan, 3, std::array{nx, ny, nz}.data(), nullptr, 0, 0, nullptr, 0, 0, type, 1);
}

cufftResult cufftSetStream(cufftHandle plan, cudaStream_t stream) {
  return with_plan(plan, [&](Plan& found) { return found.stream = stream, CUFFT_SUCCESS; });
}

// A plan here needs no work area.
cufftResult cufftGetSize(cufftHandle handle, size_t* workSize) {
  if (workSize == nullptr) return CUFFT_INVALID_VALUE;
  return with_plan(handle, [&](Plan& /*plan*/) { return *workSize = 0, CUFFT_SUCCESS; });
}

cufftResult cufftSetAutoAllocation(cufftHandle plan, int /*autoAllocate*/) {
  return with_plan(plan, [](Plan& /*plan*/) { return CUFFT_SUCCESS; });
}

cufftResult cufftSetWorkArea(cufftHandle plan, void* /*workArea*/) { return cufftSetAutoAllocation(plan, 0); }

cufftResult cufftXtExec(cufftHandle plan, void* input, void* output, int direction) {
  return execute<float>(plan, CUFFT_C2C, input, output, direction);
}

cufftResult cufftExecC2C(cufftHandle plan, cufftComplex* idata, cufftComplex* odata, int direction) {
  return execute<float>(plan, CUFFT_C2C, idata, odata, direction);
}

cufftResult cufftExecR2C(cufftHandle plan, cufftReal* idata, cufftComplex* odata) {
  return execute<float>(plan, CUFFT_R2C, idata, odata, CUFFT_FORWARD);
}

cufftResult cufftExecC2R(cufftHandle plan, cufftComplex* idata, cufftReal* odata) {
  return execute<float>(plan, CUFFT_C2R, idata, odata, CUFFT_INVERSE);
}

cufftResult cufftExecZ2Z(cufftHandle plan, cufftDoubleComplex* idata, cufftDoubleComplex* odata, int direction) {
  return execute<double>(plan, CUFFT_Z2Z, idata, odata, direction);
}

cufftResult cufftExecD2Z(cufftHandle plan, cufftDoubleReal* idata, cufftDoubleComplex* odata) {
  return execute<double>(plan, CUFFT_D2Z, idata, odata, CUFFT_FORWARD);
}

cufftResult cufftExecZ2D(cufftHandle plan, cufftDoubleComplex* idata, cufftDoubleReal* odata) {
  return execute<double>(plan, CUFFT_Z2D, idata, odata, CUFFT_INVERSE);
}

}  // extern "C"
}  // namespace fargpu::emulator::libraries
