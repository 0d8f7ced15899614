// A profile and the model's predictions, in each of the output formats.
#pragma once

#include <optional>

#include "tools/bandwidth/present.h"
#include "tools/plan/profile.h"

namespace fargpu::tools::planning {

struct Question {
  std::optional<double> intensity;  // None asks about a range of them.
  uint64_t bytes;
  uint64_t passes;
  uint64_t waits;
  bool in_double;
};

std::string present(const Profile& profile, const Question& question, bandwidth::Format format);
std::string plot(const Profile& profile, const Question& question);

}  // namespace fargpu::tools::planning
