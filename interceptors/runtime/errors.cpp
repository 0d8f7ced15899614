#include <utility>

#include "common/log.h"
#include "interceptors/runtime/call.h"

namespace fargpu::runtime {

cudaError_t unsupported(const char* name, std::atomic_flag& reported, const char* reason) {
  if (*reason == '\0') reason = "the program must do without it, or use a local GPU";
  return recorded([&] {
    if (!reported.test_and_set()) log("{} is not supported: {}", name, reason);
    return cudaErrorNotSupported;
  });
}

// This clears even a sticky error: that one lives in the context, and the next call reports it again.
RUNTIME_API cudaError_t cudaGetLastError() { return std::exchange(this_thread.last_error, cudaSuccess); }

RUNTIME_API cudaError_t cudaPeekAtLastError() { return this_thread.last_error; }

}  // namespace fargpu::runtime
