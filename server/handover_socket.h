// The daemon's side of the Unix socket that joins it to a worker. The first packet is the assignment, and each later
// one carries one of the session's sockets.
#pragma once

#include "common/fd.h"
#include "server/handover.h"

namespace fargpu {

// Where a worker finds its end.
inline constexpr int kHandoverDescriptor = 3;

// Neither waits. Both return false, with errno set, if the worker is gone or far behind.
bool send_assignment(const Fd& handover, const Assignment& assignment);
bool send_socket(const Fd& handover, const Fd& socket, const admission::Arrival& arrival = {});

}  // namespace fargpu
