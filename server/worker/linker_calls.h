#pragma once

#include "server/worker/handlers.h"

namespace fargpu::worker {

std::span<const Handler> linker_handlers();

}  // namespace fargpu::worker
