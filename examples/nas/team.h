// Who works on which slab of a grid, and on which GPU.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "examples/check.h"
#include "examples/nas/ranks.h"
#include "examples/options.h"

inline const std::vector<std::string> kClassNames{"S", "W", "A", "B"};
constexpr const char* kLessMemory = "use a smaller class, or more GPUs";

struct Slab {
  int number = 0;
  int rank = 0;  // That drives it.
  int device = 0;
  cudaStream_t stream = nullptr;  // Only in that rank.
};

// There is a slab for each rank or, in a run of one process, for each GPU.
class Team {
 public:
  // `most_slabs` gives a class's limit, a power of two. Throws UsageError.
  Team(const Options& options, Ranks& all, const std::function<int(size_t)>& most_slabs)
      : ranks(all), class_index(options.choice("--class", kClassNames)), overlap(options.yes("--overlap")) {
    funnel_ = options.choice("--sharing", {"each", "funnel"}) == 1;
    const int processes = static_cast<int>(ranks.leaders.size());
    const int most = most_slabs(class_index);
    const bool counted = options.word("--gpus") != "auto";
    if (counted && processes > 1) options.reject("--gpus", "each rank has one GPU; leave it out, or run one process");
    int count = counted ? options.count("--gpus", 1, 1 << 16) : processes;
    if (most % count != 0) {
      throw UsageError(std::to_string(count) + (counted ? " GPUs" : " ranks") + " do not divide the grid of class " +
                       kClassNames[class_index] + " into slabs; use a power of two up to " + std::to_string(most));
    }
    const bool working = !funnel_ || ranks.leaders[ranks.rank] == ranks.rank;
    ranks.keep(working);
    if (!working) return;

    int devices = 0;
    CHECK(cudaGetDeviceCount(&devices));
    const bool fixed = options.word("--device") != "auto";
    const int chosen = fixed ? options.count("--device", 0, devices - 1) : 0;
    if (processes == 1 && !fixed) {
      if (count > devices) options.reject("--gpus", "the number of visible GPUs is " + std::to_string(devices));
      while (!counted && 2 * count <= std::min(devices, most)) count *= 2;
    }
    for (int number = 0; number < count; ++number) {
      slabs.push_back({number, processes == 1 ? 0 : funnel_ ? ranks.leaders[number] : number});
    }
    const std::vector<double> views = gather_views();
    for (Slab& slab : slabs) {
      slab.device = fixed ? chosen : device_in_turn(views, slab.number, devices);
      if (!is_mine(slab)) continue;
      CHECK(cudaSetDevice(slab.device));
      CHECK(cudaStreamCreateWithFlags(&slab.stream, cudaStreamNonBlocking));
    }
    open_peers();
  }

  int size() const { return static_cast<int>(slabs.size()); }
  bool is_mine(const Slab& slab) const { return slab.rank == ranks.rank; }
  bool prints() const { return ranks.rank == 0; }

  // Calls `visit` for each slab that this process drives, with its GPU current.
  template <class Visit>
  void each(Visit visit) const {
    for (const Slab& slab : slabs) {
      if (!is_mine(slab)) continue;
      CHECK(cudaSetDevice(slab.device));
      visit(slab);
      CHECK(cudaGetLastError());
    }
  }

  void wait() const {
    each([](const Slab& slab) { CHECK(cudaStreamSynchronize(slab.stream)); });
  }

  // The seconds that `work` takes, from a moment when all ranks are ready.
  template <class Work>
  double time(Work work) const {
    wait();
    ranks.barrier();
    const double start = seconds_now();
    work();
    return seconds_now() - start;
  }

  void report(const char* benchmark, bool verified, double seconds, double operations) const {
    std::printf("%s class %s: %s\n", benchmark, kClassNames[class_index].c_str(), verified ? "verified" : "WRONG");
    std::printf("Slabs: %d, ranks: %zu, sharing: %s, overlap: %s, first GPU: %s\n", size(), ranks.leaders.size(),
                funnel_ ? "funnel" : "each", overlap ? "yes" : "no", device_name(slabs[0].device).c_str());
    std::printf("Time: %.6f s\nMop/s: %.2f\n", seconds, operations / seconds / 1e6);
  }

  Ranks& ranks;
  const size_t class_index;
  const bool overlap;
  std::vector<Slab> slabs;  // Empty in a rank whose leader works for it.

 private:
  // Ranks with the same first GPU are taken to see the same ones: a node's own, or a list of remote ones.
  std::vector<double> gather_views() const {
    cudaDeviceProp first{};
    CHECK(cudaGetDeviceProperties(&first, 0));
    const auto view = static_cast<double>(std::hash<std::string_view>()({first.uuid.bytes, sizeof first.uuid.bytes}));
    std::vector<double> views;
    for (const Slab& slab : slabs) views.push_back(is_mine(slab) ? view : 0);
    ranks.sum(views.data(), size());
    return views;
  }

  void open_peers() const {
    each([this](const Slab& slab) {
      for (const Slab& other : slabs) {
        if (!is_mine(other) || other.device == slab.device) continue;
        int possible = 0;
        CHECK(cudaDeviceCanAccessPeer(&possible, slab.device, other.device));
        // Two slabs may share a GPU, and copies work without peer access too.
        if (possible != 0 && cudaDeviceEnablePeerAccess(other.device, 0) != cudaSuccess) cudaGetLastError();
      }
    });
  }

  bool funnel_ = false;
};

inline std::unique_ptr<Ranks> join_ranks() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  if (!is_set("OMPI_COMM_WORLD_SIZE") && !is_set("PMIX_RANK") && !is_set("PMI_RANK")) return std::make_unique<Ranks>();
  void* module = dlopen("libnas_mpi.so", RTLD_NOW | RTLD_GLOBAL);
  if (module == nullptr) {
    throw std::runtime_error(std::string("cannot load MPI (") + dlerror() +
                             "); install Open MPI and build again, or run one process without a launcher");
  }
  return std::unique_ptr<Ranks>(reinterpret_cast<decltype(&join_mpi_ranks)>(dlsym(module, "join_mpi_ranks"))());
}

// A benchmark's main(). `run` says whether its results verified.
inline int run_benchmark(const char* program, int argc, char** argv, const std::function<int(size_t)>& most_slabs,
                         const std::function<bool(const Team&)>& run) {
  return exit_status(program, [&] {
    const Options options(
        argc, argv,
        {{"--class", "S", "S, W, A or B"},
         {"--gpus", "auto", "In one process, how many slabs, each on a GPU"},
         {"--device", "auto", "Put every slab on this GPU"},
         {"--sharing", "each", "each: every rank drives its slab; funnel: one rank drives its node's"},
         {"--overlap", "yes", "Compute while slabs exchange data"}});
    const std::unique_ptr<Ranks> ranks = join_ranks();
    const Team team(options, *ranks, most_slabs);
    const bool verified = team.slabs.empty() || run(team);
    std::fflush(stdout);
    ranks->leave();
    return verified;
  });
}
