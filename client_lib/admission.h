// Gets a client admitted to a server.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "common/settings.h"
#include "protocol/admission/dialer.h"
#include "transport/link.h"

namespace fargpu {

inline constexpr std::chrono::seconds kDialPatience{5};

struct Admitted {
  std::unique_ptr<transport::Link> link;
  std::optional<admission::Annex> reply;  // Nothing from a daemon of release 0.1, which never saw the petition.
  std::shared_ptr<const admission::Dialer> dialer;  // Makes invitations to this session.
};

// FARGPU_TLS and FARGPU_RESUME. Throws Error.
admission::LinkPolicy client_policy();

// Connects, shakes hands and negotiates a transport; the server starts a worker for the link. Each connection gets
// `patience` to be made, and as much again for its handshake; the petition's answer may take `wait` longer.
// Throws AdmissionError and nothing else.
Admitted open_session(const ServerAddress& server, const ClientSettings& settings, const admission::Annex& petition,
                      std::chrono::milliseconds patience = kDialPatience, std::chrono::milliseconds wait = {});

inline std::unique_ptr<transport::Link> open_link(const ServerAddress& server, const ClientSettings& settings,
                                                  std::chrono::milliseconds patience = kDialPatience) {
  return open_session(server, settings, {}, patience).link;
}

}  // namespace fargpu
