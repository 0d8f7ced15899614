// What each fuzzer defines for main.cpp.
#pragma once

#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/error.h"

namespace fargpu::fuzz {

// Valid inputs, from which the search starts.
std::vector<std::string> make_seeds();
// Ends the process over a finding.
void try_input(Bytes input);

inline void expect(bool holds, const char* property) {
  if (!holds) bug(property);
}

inline std::string string_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
inline Bytes bytes_in(std::string_view words) { return std::as_bytes(std::span(words)); }

}  // namespace fargpu::fuzz
