#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fargpu {

// The entries of a list, empty ones too. A separator ends an entry, as a newline ends a line, so none follows the last.
std::vector<std::string> split(std::string_view list, char separator);

}  // namespace fargpu
