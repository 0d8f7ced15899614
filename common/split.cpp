#include "common/split.h"

#include <algorithm>

namespace fargpu {

std::vector<std::string> split(std::string_view list, char separator) {
  std::vector<std::string> entries;
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(separator, start), list.size());
    entries.emplace_back(list.substr(start, end - start));
    start = end + 1;
  }
  return entries;
}

}  // namespace fargpu
