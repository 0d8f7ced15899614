// The roofline model of Li, Fox, von Laszewski and Chauhan (2013) for a job that is split between a CPU and a GPU, with
// a network term and a latency term. Rates are in GFLOP/s and GB/s.
#pragma once

#include <cstdint>
#include <limits>

namespace fargpu::tools::planning {

inline constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// At one precision.
struct Machine {
  double cpu_peak;
  double cpu_memory;
  double gpu_peak;
  double gpu_memory;
  double pcie;
  double network = kUnlimited;
  double wait_seconds = 0;

  // From the client's memory to the GPU's. The network and PCIe work at once, so only the slower one counts.
  double feed() const;
  // The rooflines, at an intensity in flops for each byte.
  double cpu_rate(double intensity) const;
  double resident_gpu_rate(double intensity) const;
  double fed_gpu_rate(double intensity) const;
};

struct Job {
  double intensity;  // In one pass.
  double bytes;
  uint64_t passes = 1;  // The GPU gets its data in the first, and keeps it. Both sides meet after each.
  uint64_t waits = 1;   // Over all passes.
};

struct Prediction {
  double cpu_share;
  double seconds;
  double cpu_alone;
  double gpu_alone;
};

double seconds_at_share(const Machine& machine, const Job& job, double cpu_share);
Prediction predict(const Machine& machine, const Job& job);

}  // namespace fargpu::tools::planning
