#pragma once

#include <array>
#include <cstdint>

#include "protocol/admission/digest.h"

namespace fargpu::admission {

// Lets one worker, the guest, reach the worker of another session. The client makes it and carries it as plain bytes.
// Its secret is a one-way function of the key, and admits only to that session and under that number.
struct Invitation {
  std::array<char, 64> host{};  // Numeric: the address at which the client reached the server.
  uint32_t port = 0;
  uint32_t has_key = 0;
  uint32_t tls = 0;             // The client's TlsChoice,
  uint32_t resume_seconds = 0;  // and its time to resume.
  uint64_t number = 0;          // Not 0, and new to the inviting session.
  Digest session{};
  Digest secret{};
};

}  // namespace fargpu::admission
