// Runs the meter and gathers what it found.
#pragma once

#include <functional>
#include <vector>

#include "common/error.h"
#include "common/spawn.h"
#include "tools/bandwidth/records.h"

namespace fargpu::tools::bandwidth {

struct Findings {
  Setup setup{};
  Latency latency{};
  std::vector<Stages> stages;
  std::vector<Point> points;
  std::vector<Product> products;
  Processors processors{};
};

// what() is empty if the user has been told.
class MeterFailed : public Error {
 public:
  using Error::Error;
};

// The meter gets `settings` on top of this process's variables. `on_progress` is called after each of its records.
Findings measure(const Plan& plan, const Variables& settings, const std::function<void(const Findings&)>& on_progress);

}  // namespace fargpu::tools::bandwidth
