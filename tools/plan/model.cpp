#include "tools/plan/model.h"

#include <algorithm>

namespace fargpu::tools::planning {
namespace {

// The seconds of one pass over all of the data.
struct Pass {
  Pass(const Machine& machine, const Job& job) {
    const double work = job.intensity * job.bytes / 1e9;
    cpu = work / machine.cpu_rate(job.intensity);
    fed_gpu = work / machine.fed_gpu_rate(job.intensity);
    resident_gpu = work / machine.resident_gpu_rate(job.intensity);
    latency = machine.wait_seconds * static_cast<double>(job.waits) / static_cast<double>(job.passes);
  }

  // The share at which both sides end together. With no latency it is the paper's p = Fc / (Fc + Fg).
  double balance(double gpu) const { return std::min((gpu + latency) / (cpu + gpu), 1.0); }
  double seconds(double gpu, double share) const {
    return share == 1 ? cpu : std::max(share * cpu, (1 - share) * gpu + latency);
  }

  double cpu;
  double fed_gpu;
  double resident_gpu;
  double latency;
};

}  // namespace

double Machine::feed() const { return 1 / (1 / cpu_memory + 1 / std::min(pcie, network)); }

double Machine::cpu_rate(double intensity) const { return std::min(cpu_peak, intensity * cpu_memory); }

double Machine::resident_gpu_rate(double intensity) const { return std::min(gpu_peak, intensity * gpu_memory); }

double Machine::fed_gpu_rate(double intensity) const {
  return std::min(resident_gpu_rate(intensity), intensity * feed());
}

double seconds_at_share(const Machine& machine, const Job& job, double cpu_share) {
  const Pass pass(machine, job);
  return pass.seconds(pass.fed_gpu, cpu_share) +
         static_cast<double>(job.passes - 1) * pass.seconds(pass.resident_gpu, cpu_share);
}

// The time is linear in the share, except where a pass balances, so the least is at one of those shares or at 1.
Prediction predict(const Machine& machine, const Job& job) {
  const Pass pass(machine, job);
  const auto seconds = [&](double share) { return seconds_at_share(machine, job, share); };
  const double best = std::ranges::min({pass.balance(pass.fed_gpu), pass.balance(pass.resident_gpu), 1.0}, {}, seconds);
  return {best, seconds(best), seconds(1), seconds(0)};
}

}  // namespace fargpu::tools::planning
