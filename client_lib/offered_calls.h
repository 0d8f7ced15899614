// Which calls a server has. A worker ends the session at a call that it does not know, so the client never sends one.
#pragma once

#include <unordered_set>

#include "protocol/wire.h"

namespace fargpu::client {

// From what follows the devices in the reply to OpenSession.
std::unordered_set<uint32_t> offered_calls(protocol::Decoder& reply);

}  // namespace fargpu::client
