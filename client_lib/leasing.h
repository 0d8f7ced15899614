// Tells a server which GPUs this client wants, and under what lease.
#pragma once

#include <string>
#include <vector>

#include "client_lib/admission.h"
#include "protocol/admission/errand.h"

namespace fargpu {

// For those GPUs of `sources` that are on `server`.
admission::Errand make_errand(admission::Errand::Kind kind, const ServerAddress& server,
                              const std::vector<DeviceSource>& sources, const std::string& lease_name);

// open_session(), with the lease that the environment describes. The worker has only the GPUs that were asked for:
// see admission::ordinal_of(). Throws AdmissionError and nothing else.
Admitted open_leased_session(admission::Errand::Kind kind, const ServerAddress& server, const ClientSettings& settings,
                             uint64_t window_top = 0);

}  // namespace fargpu
