#pragma once

#include <string>
#include <string_view>

namespace fargpu {

// Makes a whole line of the log, with its newline.
using LogFormat = std::string (*)(const char* name, std::string_view message);

// Replaces "NAME: MESSAGE". Call it before other threads start.
void set_log_format(LogFormat format);

}  // namespace fargpu
