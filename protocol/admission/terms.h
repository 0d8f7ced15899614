// How the two ends agree whether a connection is encrypted, and for how long its session outlives a broken link.
#pragma once

#include <sys/socket.h>

#include <cstdint>

#include "common/input.h"
#include "protocol/admission/digest.h"

namespace fargpu::admission {

enum class TlsChoice : uint32_t { kAuto, kAlways, kNever };

inline constexpr uint32_t kLongestResume = 24 * 60 * 60;

// One end's settings.
struct LinkPolicy {
  TlsChoice tls = TlsChoice::kAuto;
  uint32_t resume_seconds = 60;  // The shorter of the two ends' counts. 0 for no resuming.
};

// Both throw Error, naming the bad value. Yes and auto give `usual`.
TlsChoice parse_tls(const Input& input);
uint32_t parse_resume(const Input& input, uint32_t usual = LinkPolicy{}.resume_seconds);

bool is_loopback(const sockaddr& address);

// What a caller asks of one connection.
struct Wish {
  LinkPolicy policy;
  uint32_t on_loopback = 0;  // As the caller sees it.
  uint32_t round = 0;        // 0 for a link's first connections, and higher at each try to resume it.
  uint64_t guest = 0;        // The number of an invitation, or 0 for the session's own client.
};

struct Terms {
  uint32_t encrypted = 0;
  uint32_t resume_seconds = 0;
};

// What a worker is told about an admitted connection.
struct Arrival {
  Terms terms;
  uint32_t round = 0;
  uint64_t guest = 0;
  Digest secret{};  // TLS's pre-shared key. It is of use on this connection only.
};

}  // namespace fargpu::admission
