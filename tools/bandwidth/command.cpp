// `fargpu bandwidth`: its options, and the order of its steps.
#include <algorithm>

#include "tools/bandwidth/options.h"
#include "tools/bandwidth/tune.h"
#include "tools/commands.h"
#include "tools/output/plot.h"
#include "tools/output/progress_bar.h"
#include "tools/server_options.h"

namespace fargpu::tools {
namespace {

using namespace bandwidth;

constexpr uint64_t kUsualMilliseconds = 15;
constexpr uint64_t kTrialMilliseconds = 150;

struct Options : MeterOptions {
  Option smallest{"--min-size", "SIZE", "The smallest copy", "1"};
  Option largest{"--max-size", "SIZE", "The largest copy (default: 1 GiB, or 32 MiB on an emulated GPU)"};
  Option time{"--time", "MS", "Milliseconds for each size (default: 15, or 150 with --tune)"};
  Option tune{"--tune", "", "Search the chunk size, depth and stripes, and print settings to paste"};
};

Plan read_plan(const Arguments& arguments, const Options& options) {
  const Input smallest = *arguments.find(options.smallest);
  Plan plan{.device = options.read_device(arguments),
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
  const Format format = options.read_format(arguments);
  std::optional<PlotFile> plot_file;
  if (const std::optional<Input> name = arguments.find(options.plot)) {
    if (plan.trial) throw Error("--tune makes no sweep for --plot to draw; give only one");
    plot_file.emplace(*name);
  }
  return with_servers(arguments, [&] {
    if (plan.trial) return print(tune(plan, format));
    const Findings findings = sweep(plan);
    print(present(findings, format));
    if (plot_file) plot_file->write(plot(findings));
  });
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
