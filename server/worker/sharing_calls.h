#pragma once

#include "server/worker/handlers.h"

namespace fargpu::worker {

std::span<const Handler> sharing_handlers();

}  // namespace fargpu::worker
