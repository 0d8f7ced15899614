#include "common/lease_settings.h"

#include <algorithm>

#include "common/duration.h"
#include "common/text.h"
#include "common/variables.h"

namespace fargpu {

bool parse_lease_kind(const Input& input) {
  const std::string word = lower_case(input.value());
  if (word != "shared" && word != "exclusive") input.reject("not a kind of lease; use shared or exclusive");
  return word == "exclusive";
}

std::string parse_lease_name(const Input& input) {
  const std::string& name = input.value();
  if (name.empty() || name.size() > kLongestLeaseName ||
      !std::ranges::all_of(name, [](char letter) { return letter >= ' ' && letter <= '~'; })) {
    input.reject(text("use from 1 to {} printable ASCII characters", kLongestLeaseName));
  }
  return name;
}

LeaseSettings client_lease() {
  LeaseSettings lease{.exclusive = parse_lease_kind(variables::kLease.or_default()),
                      .wait = parse_duration(variables::kWait.or_default())};
  if (const std::optional<Input> name = variables::kLeaseName.find()) lease.name = parse_lease_name(*name);
  return lease;
}

}  // namespace fargpu
