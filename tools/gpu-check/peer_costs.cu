// What copies and events between devices 0 and 1 cost. Prints "name value" lines.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr size_t kLongCopy = size_t{256} << 20;
constexpr int kChain = 100;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "peer_costs: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

struct Side {
  explicit Side(int device) {
    check(cudaSetDevice(device));
    check(cudaMalloc(&memory, kLongCopy));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  void* memory = nullptr;
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
};

// Until the work that it queues in `stream` is complete.
template <class Work>
double median_seconds(cudaStream_t stream, const Work& work) {
  std::vector<double> times(7);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    check(cudaStreamSynchronize(stream));
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void follow(const Side& later, const Side& earlier) {
  check(cudaEventRecord(earlier.event, earlier.stream));
  check(cudaStreamWaitEvent(later.stream, earlier.event));
}

}  // namespace

int main() {
  const Side source(0), target(1);
  const auto copies = [&](cudaStream_t stream, size_t bytes, int count) {
    return median_seconds(stream, [&] {
      for (int i = 0; i < count; ++i) check(cudaMemcpyPeerAsync(target.memory, 1, source.memory, 0, bytes, stream));
    });
  };
  std::printf("push_gb_s %.2f\n", kLongCopy / copies(source.stream, kLongCopy, 1) / 1e9);
  std::printf("pull_gb_s %.2f\n", kLongCopy / copies(target.stream, kLongCopy, 1) / 1e9);
  std::printf("small_copy_us %.1f\n", 1e6 * copies(target.stream, 4, kChain) / kChain);
  const double chain = median_seconds(source.stream, [&] {
    for (int i = 0; i < kChain; ++i) follow(target, source), follow(source, target);
  });
  std::printf("event_us %.1f\n", 1e6 * chain / (2 * kChain));
}
