// The fields of the handshake that say which GPUs a client wants and how, or put a question to the daemon itself.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "protocol/admission/annex.h"

namespace fargpu::admission {

inline constexpr Field kErrandField{16};  // From the client: an Errand.
// From the server, a byte for each: a lease's GPUs, or a worker's in its own order. With none, a worker counts as the
// server does.
inline constexpr Field kGpusField{17};
inline constexpr Field kStatusField{18};  // From the server: JSON.
// From the server, in place of a session or a lease: why the client cannot have a GPU that it listed, whatever it
// waits.
inline constexpr Field kNoGpuField{19};

// Bit N is the GPU that the server counts as N.
using GpuSet = uint64_t;
inline constexpr int kMostGpus = 64;
constexpr GpuSet gpu_bit(int gpu) { return GpuSet{1} << gpu; }

struct Errand {
  enum Kind : uint32_t {
    kCompute = 1,  // A session.
    kWatch,        // A session that can only ask NVML, and so needs no lease.
    kStatus,
    kTakeLease,
    kShowLease,
    kEndLease,
  };
  enum Flag : uint32_t {
    kExclusive = 1,
    kWholeServer = 2,  // Every GPU that this client may have, and not only `gpus`.
  };

  Kind kind = kCompute;
  uint32_t flags = 0;
  GpuSet gpus = 0;
  uint32_t highest_gpu = 0;  // Of those asked for. It may lie beyond a GpuSet.
  uint32_t count = 0;        // kTakeLease: as many free ones as there are, up to this. 0 for all or none.
  uint64_t wait_ms = 0;
  // The end of the window that OpenSession will give, which a spare worker must have known. 0 takes no spare.
  uint64_t window_top = 0;
  std::array<char, 128> lease{};
  std::array<char, 64> tenant{};  // Whose lease, if an operator acts for another.
};

static_assert(sizeof(Errand) == 232);

template <size_t Size>
std::string_view text_of(const std::array<char, Size>& field) {
  return {field.begin(), std::ranges::find(field, '\0')};
}

// The worker's number for the server's GPU. Past its last if it has no such GPU.
inline int ordinal_of(const std::optional<Annex>& reply, int gpu) {
  const Bytes order = reply ? reply->find_bytes(kGpusField).value_or(Bytes()) : Bytes();
  return order.empty() ? gpu : static_cast<int>(std::ranges::find(order, static_cast<std::byte>(gpu)) - order.begin());
}

// The reverse.
inline int gpu_of(const std::optional<Annex>& reply, int ordinal) {
  const Bytes order = reply ? reply->find_bytes(kGpusField).value_or(Bytes()) : Bytes();
  return static_cast<size_t>(ordinal) < order.size() ? static_cast<int>(order[ordinal]) : ordinal;
}

}  // namespace fargpu::admission
