#include "tools/bandwidth/options.h"

#include "common/bytes.h"
#include "common/log.h"
#include "tools/server_options.h"

namespace fargpu::tools::bandwidth {

int MeterOptions::read_device(const Arguments& arguments) const {
  return static_cast<int>(arguments.find(device)->count(0, 65'535));
}

Format MeterOptions::read_format(const Arguments& arguments) const {
  const bool as_csv = is_set(arguments, csv);
  const bool as_json = is_set(arguments, json);
  if (as_csv && as_json) throw Error("--csv and --json both write to stdout; give only one");
  return as_csv ? Format::kCsv : as_json ? Format::kJson : Format::kText;
}

bool is_set(const Arguments& arguments, const Option& flag) {
  const std::optional<Input> given = arguments.find(flag);
  return given && given->boolean();
}

uint64_t copy_size(const Input& input) {
  const uint64_t bytes = input.size();
  if (bytes == 0 || bytes > 64 * kGiB) input.reject("use a size from 1 byte to 64 GiB");
  return bytes;
}

uint64_t milliseconds(const Input& input) {
  std::string typed = lower_case(input.value());
  const bool in_seconds = typed.ends_with('s') && !typed.ends_with("ms");
  if (typed.ends_with('s')) typed.resize(typed.size() - (in_seconds ? 1 : 2));
  try {
    const Input number(input.source(), typed);
    return in_seconds ? 1000 * number.count(0, 60) : number.count(0, 60'000);
  } catch (const Error&) {
    input.reject("use whole milliseconds or seconds up to a minute, like 50, 50 ms or 2 s");
  }
}

int with_servers(const Arguments& arguments, const std::function<void()>& body) {
  export_server_options(arguments);
  if (client_settings().sources.empty()) throw Error("no server was given; use --servers HOST, --emulate or --local");
  try {
    body();
    return 0;
  } catch (const MeterFailed& failure) {
    if (*failure.what() != '\0') log_line(failure.what());
    return 1;
  }
}

}  // namespace fargpu::tools::bandwidth
