#include "server/worker/address_fence.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "common/bytes.h"

namespace fargpu::worker {
namespace {

constexpr uint64_t kPage = 4 * kKiB;

// Straight system calls: a sanitizer's mmap would build shadow memory for terabytes. Zero on failure.
uint64_t reserve(uint64_t size) {
  const long start = ::syscall(SYS_mmap, 0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == -1 ? 0 : static_cast<uint64_t>(start);
}

void release(uint64_t start, uint64_t size) { ::syscall(SYS_munmap, start, size); }

// The end of each reserved range, by its start. Complete before the session opens.
std::map<uint64_t, uint64_t>& fenced_ranges() {
  static auto& ranges = *new std::map<uint64_t, uint64_t>;
  return ranges;
}

bool searches_downwards() {
  const uint64_t first = reserve(16 * kGiB);
  const uint64_t second = reserve(16 * kGiB);
  if (first != 0) release(first, 16 * kGiB);
  if (second != 0) release(second, 16 * kGiB);
  return second != 0 && second < first;
}

}  // namespace

void fence_addresses_above(uint64_t top) {
  // Under a limit on address space, or in the legacy layout, the fence would take what the driver needs.
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY || !searches_downwards()) return;

  for (uint64_t size = uint64_t{1} << 46; size >= kPage;) {
    const uint64_t start = reserve(size);
    if (start != 0 && start < top) release(start, std::min(size, top - start));
    if (start != 0 && start + size > top) fenced_ranges()[std::max(start, top)] = start + size;
    if (start + size <= top || start == 0) size /= 2;
  }
}

bool is_fenced(uint64_t start, uint64_t size) {
  uint64_t reached = start;
  for (const auto& [begin, end] : fenced_ranges()) {
    if (begin <= reached) reached = std::max(reached, end);
  }
  return reached - start >= size;
}

}  // namespace fargpu::worker
