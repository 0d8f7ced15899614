// NAS FT: the heat equation in three dimensions, solved by Fourier transforms. The data stays on the GPUs.
//
// In space, a slab is a range of z, stored as [z][y][x]. In frequency it is a range of y, stored as [z][y][x] too. A
// transform is therefore one over x and y, an exchange between all slabs, and one over z.

#include <cufft.h>

#include <cmath>

#include "examples/nas/exchange.h"
#include "examples/nas/ft_classes.h"
#include "examples/nas/random.h"

using Complex = cufftDoubleComplex;

constexpr double kDiffusivity = 1e-6;
constexpr double kTolerance = 1e-12;
constexpr int kSamples = 1024;
constexpr int kBlock = 256;
constexpr int kDrawsInThread = 64;  // Pays for the thread's leap into the sequence.

// Every size is a power of two.
struct Shape {
  int nx, ny, nz;
  int rows, planes;  // A slab's share of y, and of z.

  __host__ __device__ size_t points() const { return size_t{1} * nx * ny * planes; }
};

// `first` is the slab's place in the whole grid, and `stride` the leap over one element for each thread.
__global__ void draw_field(Complex* field, size_t first, uint64_t stride) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  const size_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  uint64_t state = times(kSeed, leap(2 * (first + thread) + 1));
  for (int i = 0; i < kDrawsInThread; ++i, state = times(state, stride)) {
    field[thread + i * threads] = {fraction(state), fraction(times(state, kMultiplier))};
  }
}

// Moves between a slab in space and its blocks for the exchange, [slab][z][y][x]. The grid is (piece, z, slab).
template <bool kToBlocks>
__global__ void regroup(Complex* __restrict__ field, Complex* __restrict__ blocks, int piece) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= piece) return;
  const size_t in_field = size_t{blockIdx.y * gridDim.z + blockIdx.z} * piece + at;
  const size_t in_blocks = size_t{blockIdx.z * gridDim.y + blockIdx.y} * piece + at;
  if (kToBlocks) {
    blocks[in_blocks] = field[in_field];
  } else {
    field[in_field] = blocks[in_blocks];
  }
}

// A wave's decay is the product of its three axes'. Each thread takes a column in z.
__global__ void evolve(const Complex* __restrict__ spectrum, Complex* __restrict__ evolved,
                       const double* __restrict__ decay, Shape shape, int first_row) {
  const int plane = shape.nx * shape.rows;
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= plane) return;
  const int x = column % shape.nx;
  const int y = first_row + column / shape.nx;
  const double across = decay[min(x, shape.nx - x)] * decay[min(y, shape.ny - y)];
#pragma unroll 4
  for (int z = 0, at = column; z < shape.nz; ++z, at += plane) {
    const double factor = across * decay[min(z, shape.nz - z)];
    const Complex wave = spectrum[at];
    evolved[at] = {wave.x * factor, wave.y * factor};
  }
}

// A sample of another slab is zero.
__global__ void sample(const Complex* field, Complex* samples, Shape shape, int first_plane) {
  const int j = blockIdx.x * blockDim.x + threadIdx.x + 1;
  const int z = 5 * j % shape.nz - first_plane;
  const bool here = z >= 0 && z < shape.planes;
  samples[j - 1] = here ? field[(z * shape.ny + 3 * j % shape.ny) * shape.nx + j % shape.nx] : Complex{0, 0};
}

void check_fft(cufftResult result) {
  if (result == CUFFT_ALLOC_FAILED)
    throw std::runtime_error(std::string("too little GPU memory for cuFFT; ") + kLessMemory);
  if (result != CUFFT_SUCCESS) throw std::runtime_error("cuFFT failed with status " + std::to_string(result));
}

class Solver {
 public:
  Solver(const Team& team, const FtClass& problem)
      : team_(team),
        shape_{problem.nx, problem.ny, problem.nz, problem.ny / team.size(), problem.nz / team.size()},
        steps_(static_cast<int>(problem.checksums.size())),
        waves_(std::max({problem.nx, problem.ny, problem.nz}) / 2 + 1),
        parts_(team.size()),
        exchanges_(team.overlap && team.size() > 1 ? 2 : 1, Exchange(team)) {
    std::vector<double> decay;
    for (int step = 1; step <= steps_; ++step) {
      for (int k = 0; k < waves_; ++k) decay.push_back(std::exp(-4 * M_PI * M_PI * kDiffusivity * step * k * k));
    }
    team.each([&](const Slab& slab) { prepare(slab, decay); });
    if (team.size() > 1) connect();
  }

  // The checksum of each of the first `steps` steps.
  std::vector<std::complex<double>> solve(int steps) {
    transform_field();
    // With two sets of buffers, a step's exchange runs beside the next step's first half and the last one's second.
    const int lag = static_cast<int>(exchanges_.size()) - 1;
    for (int step = 0; step < steps + lag; ++step) {
      if (step < steps) begin_step(step);
      if (step >= lag) end_step(step - lag);
    }
    team_.each([&](const Slab& slab) {
      const Part& part = parts_[slab.number];
      CHECK(cudaMemcpyAsync(part.host_samples, part.samples, steps * kSamples * sizeof(Complex), cudaMemcpyDeviceToHost,
                            slab.stream));
    });
    team_.wait();
    std::vector<std::complex<double>> sums(steps);
    team_.each([&](const Slab& slab) {
      const Complex* samples = parts_[slab.number].host_samples;
      for (int i = 0; i < steps * kSamples; ++i) sums[i / kSamples] += std::complex(samples[i].x, samples[i].y);
    });
    team_.ranks.sum(reinterpret_cast<double*>(sums.data()), 2 * steps);
    for (std::complex<double>& sum : sums) sum /= static_cast<double>(shape_.points() * team_.size());
    return sums;
  }

 private:
  // A slab's memory and plans. A lone slab needs no exchange, so its field, outbox and inbox are one array.
  struct Part {
    Complex* spectrum;
    Complex* field;
    Complex* outbox[2];
    Complex* inbox[2];
    Complex* samples;
    Complex* host_samples;
    double* decay;
    cufftHandle over_xy;
    cufftHandle over_z;
  };

  void prepare(const Slab& slab, const std::vector<double>& decay) {
    Part& part = parts_[slab.number];
    const auto new_array = [&] { return device_array<Complex>(shape_.points(), kLessMemory); };
    part.spectrum = new_array();
    part.field = new_array();
    for (size_t set = 0; set < exchanges_.size(); ++set) {
      part.outbox[set] = team_.size() > 1 ? new_array() : part.field;
      part.inbox[set] = team_.size() > 1 ? new_array() : part.field;
    }
    part.samples = device_array<Complex>(steps_ * kSamples, kLessMemory);
    CHECK(cudaMallocHost(&part.host_samples, steps_ * kSamples * sizeof(Complex)));
    part.decay = device_array<double>(decay.size(), kLessMemory);
    CHECK(
        cudaMemcpyAsync(part.decay, decay.data(), decay.size() * sizeof(double), cudaMemcpyHostToDevice, slab.stream));

    int plane[] = {shape_.ny, shape_.nx};
    const int columns = shape_.nx * shape_.rows;
    check_fft(cufftPlanMany(&part.over_xy, 2, plane, nullptr, 1, 0, nullptr, 1, 0, CUFFT_Z2Z, shape_.planes));
    check_fft(
        cufftPlanMany(&part.over_z, 1, &shape_.nz, &shape_.nz, columns, 1, &shape_.nz, columns, 1, CUFFT_Z2Z, columns));
    for (const cufftHandle plan : {part.over_xy, part.over_z}) check_fft(cufftSetStream(plan, slab.stream));
  }

  // Both directions of the transform send block q of slab p to block p of slab q.
  void connect() {
    const size_t block = shape_.points() / team_.size();
    const auto at = [block](Complex* array, int index) { return array == nullptr ? nullptr : array + index * block; };
    for (size_t set = 0; set < exchanges_.size(); ++set) {
      // By distance, so that the slabs do not all send to the same one at once.
      for (int distance = 0; distance < team_.size(); ++distance) {
        for (int from = 0; from < team_.size(); ++from) {
          const int to = (from + distance) % team_.size();
          exchanges_[set].add(from, at(parts_[from].outbox[set], to), to, at(parts_[to].inbox[set], from),
                              block * sizeof(Complex));
        }
      }
    }
  }

  static int blocks_for(int threads) { return (threads + kBlock - 1) / kBlock; }

  template <bool kToBlocks>
  void regroup_field(const Slab& slab, Complex* blocks) const {
    if (team_.size() == 1) return;
    const int piece = shape_.nx * shape_.rows;
    regroup<kToBlocks><<<dim3(blocks_for(piece), shape_.planes, team_.size()), kBlock, 0, slab.stream>>>(
        parts_[slab.number].field, blocks, piece);
  }

  void transform_field() {
    team_.each([&](const Slab& slab) {
      const Part& part = parts_[slab.number];
      const int threads = shape_.points() / kDrawsInThread;
      draw_field<<<blocks_for(threads), std::min(threads, kBlock), 0, slab.stream>>>(
          part.field, slab.number * shape_.points(), leap(2 * threads));
      check_fft(cufftExecZ2Z(part.over_xy, part.field, part.field, CUFFT_FORWARD));
      regroup_field<true>(slab, part.outbox[0]);
    });
    exchanges_[0].start();
    exchanges_[0].finish();
    team_.each([&](const Slab& slab) {
      const Part& part = parts_[slab.number];
      check_fft(cufftExecZ2Z(part.over_z, part.inbox[0], part.spectrum, CUFFT_FORWARD));
    });
  }

  void begin_step(int step) {
    const size_t set = step % exchanges_.size();
    team_.each([&](const Slab& slab) {
      const Part& part = parts_[slab.number];
      evolve<<<blocks_for(shape_.nx * shape_.rows), kBlock, 0, slab.stream>>>(
          part.spectrum, part.outbox[set], part.decay + step * waves_, shape_, slab.number * shape_.rows);
      check_fft(cufftExecZ2Z(part.over_z, part.outbox[set], part.outbox[set], CUFFT_INVERSE));
    });
    exchanges_[set].start();
  }

  void end_step(int step) {
    const size_t set = step % exchanges_.size();
    exchanges_[set].finish();
    team_.each([&](const Slab& slab) {
      const Part& part = parts_[slab.number];
      regroup_field<false>(slab, part.inbox[set]);
      check_fft(cufftExecZ2Z(part.over_xy, part.field, part.field, CUFFT_INVERSE));
      sample<<<kSamples / kBlock, kBlock, 0, slab.stream>>>(part.field, part.samples + step * kSamples, shape_,
                                                            slab.number * shape_.planes);
    });
  }

  const Team& team_;
  Shape shape_;
  int steps_;
  int waves_;
  std::vector<Part> parts_;
  std::vector<Exchange> exchanges_;
};

bool run(const Team& team) {
  const FtClass& problem = kFtClasses[team.class_index];
  const int steps = static_cast<int>(problem.checksums.size());
  Solver solver(team, problem);
  solver.solve(1);  // The benchmark's rules leave first uses out of the time.
  std::vector<std::complex<double>> checksums;
  const double seconds = team.time([&] { checksums = solver.solve(steps); });

  bool verified = true;
  for (int step = 0; step < steps; ++step) {
    const double error = std::abs((checksums[step] - problem.checksums[step]) / problem.checksums[step]);
    verified &= error <= kTolerance;
    if (!team.prints()) continue;
    std::printf("Step %2d  checksum %.15e %.15e  error %.1e\n", step + 1, checksums[step].real(),
                checksums[step].imag(), error);
  }
  // The benchmark's own count of operations.
  const double points = 1.0 * problem.nx * problem.ny * problem.nz;
  const double each = 14.8157 + 7.19641 * std::log(points) + (5.23518 + 7.21113 * std::log(points)) * steps;
  if (team.prints()) team.report("FT", verified, seconds, points * each);
  return verified;
}

int main(int argc, char** argv) {
  const auto most_slabs = [](size_t index) { return std::min(kFtClasses[index].ny, kFtClasses[index].nz); };
  return run_benchmark("nas_ft", argc, argv, most_slabs, run);
}
