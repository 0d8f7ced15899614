// `fargpu bandwidth`: its options, and the order of its steps.
#include <algorithm>

#include "common/bytes.h"
#include "common/log.h"
#include "tools/bandwidth/tune.h"
#include "tools/commands.h"
#include "tools/output/plot.h"
#include "tools/output/progress_bar.h"
#include "tools/server_options.h"

namespace fargpu::tools {
namespace {

using namespace bandwidth;

constexpr uint64_t kLargestSize = 64 * kGiB;
constexpr uint64_t kUsualMilliseconds = 15;
constexpr uint64_t kTrialMilliseconds = 150;

struct Options {
  Option device{"--device", "N", "Which GPU, counted as a program would", "0"};
  Option smallest{"--min-size", "SIZE", "The smallest copy", "1"};
  Option largest{"--max-size", "SIZE", "The largest copy (default: 1 GiB, or 32 MiB on an emulated GPU)"};
  Option time{"--time", "MS", "Milliseconds for each size (default: 15, or 150 with --tune)"};
  Option csv{"--csv", "", "Print CSV"};
  Option json{"--json", "", "Print JSON"};
  Option plot{"--plot", "FILE.svg", "Also draw the results"};
  Option tune{"--tune", "", "Search the chunk size, depth and stripes, and print settings to paste"};
};

bool is_set(const Arguments& arguments, const Option& flag) {
  const std::optional<Input> given = arguments.find(flag);
  return given && given->boolean();
}

uint64_t copy_size(const Input& input) {
  const uint64_t bytes = input.size();
  if (bytes == 0 || bytes > kLargestSize) input.reject("use a size from 1 byte to 64 GiB");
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

Plan read_plan(const Arguments& arguments, const Options& options) {
  const Input smallest = *arguments.find(options.smallest);
  Plan plan{.device = static_cast<int>(arguments.find(options.device)->count(0, 65'535)),
            .smallest = copy_size(smallest),
            .trial = is_set(arguments, options.tune)};
  if (const std::optional<Input> largest = arguments.find(options.largest)) {
    plan.largest = copy_size(*largest);
    if (plan.smallest > plan.largest) smallest.reject("it is above --max-size; lower it, or raise that");
  }
  const std::optional<Input> time = arguments.find(options.time);
  const uint64_t usual = plan.trial ? kTrialMilliseconds : kUsualMilliseconds;
  plan.seconds = static_cast<double>(time ? milliseconds(*time) : usual) / 1000;
  return plan;
}

Format read_format(const Arguments& arguments, const Options& options) {
  const bool csv = is_set(arguments, options.csv);
  const bool json = is_set(arguments, options.json);
  if (csv && json) throw Error("--csv and --json both write to stdout; give only one");
  return csv ? Format::kCsv : json ? Format::kJson : Format::kText;
}

Findings sweep(const Plan& plan) {
  const ProgressBar bar;
  return measure(plan, {}, [&bar](const Findings& so_far) {
    if (so_far.points.empty()) return bar.show(0, "latency, link and PCIe");
    const Point& last = so_far.points.back();
    bar.show(static_cast<double>(so_far.points.size()) / static_cast<double>(so_far.setup.points),
             text("{}, {}, {}", name_of(last.series.direction), name_of(last.series.memory), size_text(last.bytes)));
  });
}

int run_bandwidth(const Arguments& arguments) {
  const Options options;
  const Plan plan = read_plan(arguments, options);
  const Format format = read_format(arguments, options);
  std::optional<PlotFile> plot_file;
  if (const std::optional<Input> name = arguments.find(options.plot)) {
    if (plan.trial) throw Error("--tune makes no sweep for --plot to draw; give only one");
    plot_file.emplace(*name);
  }
  export_server_options(arguments);
  if (client_settings().sources.empty()) throw Error("no server was given; use --servers HOST, --emulate or --local");
  try {
    if (plan.trial) {
      print(tune(plan, format));
      return 0;
    }
    const Findings findings = sweep(plan);
    print(present(findings, format));
    if (plot_file) plot_file->write(plot(findings));
    return 0;
  } catch (const MeterFailed& failure) {
    if (*failure.what() != '\0') log_line(failure.what());
    return 1;
  }
}

}  // namespace

Command bandwidth_command() {
  const Options own;
  std::vector<Option> options = server_options();
  options.insert(options.end(),
                 {own.device, own.smallest, own.largest, own.time, own.csv, own.json, own.plot, own.tune});
  return {.name = "bandwidth",
          .summary = "Measure copies, call latency, the bare link and the server's PCIe",
          .options = options,
          .examples = {"fargpu bandwidth --servers gpu1 --plot gpu1.svg", "fargpu bandwidth --servers gpu1 --tune"},
          .run = run_bandwidth};
}

}  // namespace fargpu::tools
