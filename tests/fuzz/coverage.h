#pragma once

namespace fargpu::fuzz {

// From now on, what a forked child runs counts as this process's coverage.
bool share_coverage_with_children();

}  // namespace fargpu::fuzz
