// Findings in each of the output formats.
#pragma once

#include "tools/bandwidth/findings.h"
#include "tools/output/table.h"

namespace fargpu::tools::bandwidth {

inline constexpr const char* kEmulatedNote = "This GPU is emulated, so these timings are not a GPU's.";

enum class Format : uint8_t { kText, kCsv, kJson };

// What was measured on: the top of the text, and of the JSON object.
std::string heading(const Setup& setup);
Fields facts(const Setup& setup);

std::string present(const Findings& findings, Format format);
std::string plot(const Findings& findings);

}  // namespace fargpu::tools::bandwidth
