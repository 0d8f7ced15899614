// What the split examples share around the Splitter: options, the model's share, timing and the check.
#pragma once

#include <sched.h>

#include <cmath>
#include <functional>
#include <sstream>

#include "examples/options.h"
#include "examples/split/splitter.h"

struct Study {
  Job job;
  double flops_for_row;  // In one pass.
  std::function<void(double* table)> fill;
  // The first pass's parameters.
  std::function<Numbers(const double* table)> start;
  // From a pass's sums, the next parameters. The last of them are the result.
  std::function<Numbers(const Numbers& sums)> update;
  // The result from the same start, by one thread and the textbook's formulas.
  std::function<Numbers(const double* table, Numbers parameters)> plain;
};

// From -1 to 1, and the same on any machine. It is SplitMix64's mixing function.
inline double noise(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-52 - 1;
}

// The roofline model's p = Fc / (Fc + Fg), with a latency for each pass. The rates are those that this job attains on
// a sample of its rows. Only the first pass uploads, so it balances at another share than the later ones do, and the
// best share is one of the two.
inline double model_share(const Job& job, const double* table, const Numbers& parameters, int threads) {
  Job sample = job;
  const auto time_passes = [&](size_t rows, double share) {
    sample.rows = rows;
    Splitter splitter(sample, table, share, threads);
    Numbers seconds;
    for (int pass = 0; pass < 3; ++pass) {
      const double start = seconds_now();
      splitter.pass(parameters);
      seconds.push_back(seconds_now() - start);
    }
    return std::pair(seconds[0], std::min(seconds[1], seconds[2]));
  };
  const size_t rows = (job.rows + 3) / 4;
  const double scale = static_cast<double>(job.rows) / rows;
  const double latency = time_passes(1, 0).second;
  const double cpu = scale * time_passes(rows, 1).second;
  const auto gpu = time_passes(rows, 0);
  const double first = scale * std::max(gpu.first - latency, 0.0);
  const double later = scale * std::max(gpu.second - latency, 0.0);

  const auto seconds = [&](double p) {
    const auto pass = [&](double alone) { return p == 1 ? cpu : std::max(p * cpu, (1 - p) * alone + latency); };
    return pass(first) + (job.passes - 1) * pass(later);
  };
  const auto balance = [&](double alone) { return std::min((alone + latency) / (cpu + alone), 1.0); };
  return std::min({balance(first), balance(later), 1.0}, [&](double a, double b) { return seconds(a) < seconds(b); });
}

struct Share {
  std::string name;
  double value;  // NaN leaves it to the model.
};

inline std::vector<Share> read_shares(const Options& options) {
  constexpr const char* kRemedy = "use model, dynamic, a fraction such as 0.25 or a percentage such as 25%";
  std::vector<Share> shares;
  std::istringstream list(options.word("--share"));
  for (std::string entry; std::getline(list, entry, ',');) {
    entry = tidy(entry);
    if (entry == "model" || entry == "dynamic") {
      shares.push_back({entry, entry == "model" ? NAN : kDynamic});
      continue;
    }
    char* end = nullptr;
    const double number = std::strtod(entry.c_str(), &end);
    const double value = tidy(end) == "%" ? number / 100 : tidy(end).empty() ? number : NAN;
    if (end == entry.c_str() || !(value >= 0 && value <= 1)) options.reject("--share", kRemedy);
    shares.push_back({"fixed", value});
  }
  if (shares.empty()) options.reject("--share", kRemedy);
  return shares;
}

// Relative to the largest expected value. NaN if any value is.
inline double largest_error(const Numbers& got, const Numbers& expected) {
  double error = 0;
  double scale = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(got[i] - expected[i])) return NAN;
    error = std::max(error, std::abs(got[i] - expected[i]));
    scale = std::max(scale, std::abs(expected[i]));
  }
  return error / scale;
}

// A batch system or mpirun often allows fewer than the node has.
inline int allowed_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
}

// An example's main(). It runs the study once for each share, and prints a line for each.
inline int run_study(const char* program, int argc, char** argv, std::vector<Options::Known> known,
                     const std::function<Study(const Options&)>& make) {
  // Sums differ only in their order.
  constexpr double kTolerance = 1e-9;
  // One core drives the GPUs.
  const int cores = std::max(allowed_cores() - 1, 1);
  known.insert(known.end(), {{"--share", "model", "The CPU's: model, dynamic, 0.25 or 25%; or several, with commas"},
                             {"--threads", std::to_string(cores), "CPU threads"},
                             {"--check", "yes", "Compare with a plain computation by one thread"}});
  return exit_status(program, [&] {
    const Options options(argc, argv, known);
    const Study study = make(options);
    const Job& job = study.job;
    const std::vector<Share> shares = read_shares(options);
    const int threads = options.count("--threads", 1, 1024);
    const bool checks = options.yes("--check");
    const std::string gpu = device_name();

    const size_t bytes = job.rows * job.columns * sizeof(double);
    double* table = nullptr;
    const cudaError_t pinning = cudaMallocHost(&table, bytes);
    if (pinning == cudaErrorMemoryAllocation) {
      throw std::runtime_error("cannot pin " + std::to_string(bytes >> 20) + " MiB of host memory; use fewer --rows");
    }
    CHECK(pinning);
    study.fill(table);
    const Numbers start = study.start(table);
    const Numbers expected = checks ? study.plain(table, start) : Numbers();
    std::printf("%s on %s, CPU threads: %d\nJob: intensity %g, size %zu, passes %d\n", program, gpu.c_str(), threads,
                study.flops_for_row * job.rows / bytes, bytes, job.passes);
    // A row for each GPU, since each loads the kernel at its first launch.
    int devices = 0;
    CHECK(cudaGetDeviceCount(&devices));
    Job first_use = job;
    first_use.rows = std::min<size_t>(devices, job.rows);
    Splitter(first_use, table, 0, threads).pass(start);

    bool all_right = true;
    for (const Share& share : shares) {
      Splitter splitter(job, table, std::isnan(share.value) ? model_share(job, table, start, threads) : share.value,
                        threads);
      Numbers result = start;
      const double begun = seconds_now();
      for (int pass = 0; pass < job.passes; ++pass) result = study.update(splitter.pass(result));
      const double seconds = seconds_now() - begun;
      std::printf("%-7s  CPU share %5.1f%%  %.6f s  uploaded %zu bytes", share.name.c_str(), 100 * splitter.cpu_share(),
                  seconds, splitter.uploaded_bytes());
      if (checks) {
        const double error = largest_error(result, expected);
        all_right &= error <= kTolerance;
        std::printf("  error %.1e  %s", error, error <= kTolerance ? "verified" : "WRONG");
      }
      std::printf("\n");
    }
    CHECK(cudaFreeHost(table));
    return all_right;
  });
}
