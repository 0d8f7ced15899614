// fargpu-memtest: runs the patterns on each GPU, and prints what they find.
#include <array>
#include <random>

#include "common/bytes.h"
#include "common/error.h"
#include "tools/memtest/options.h"
#include "tools/memtest/patterns.h"
#include "tools/output/progress_bar.h"
#include "tools/output/table.h"

namespace fargpu::tools::memtest {
namespace {

constexpr uint64_t kBytesOnEmulator = 64 * kKiB;

std::string describe_fault(const Fault& fault, const Bench& bench) {
  std::string bits;
  for (unsigned bit = 0; bit < 32; ++bit) {
    if (((fault.expected ^ fault.found) >> bit & 1) != 0) bits += text("{}{}", bits.empty() ? "" : ",", bit);
  }
  return text("    address {:#x} (offset {:#x}): wrote {:#010x}, read {:#010x}, bad bits {}\n", fault.address,
              fault.address - bench.all().address, fault.expected, fault.found, bits);
}

// Returns whether it passed.
bool run_test(const Test& test, const Bench& bench, const Plan& plan, std::mt19937& random) {
  {
    const ProgressBar bar;
    const auto place = static_cast<double>(&test - tests().data());
    for (unsigned round = 0; round < test.rounds; ++round) {
      bar.show((place + static_cast<double>(round) / test.rounds) / static_cast<double>(tests().size()), test.name);
      test.run({bench, round, static_cast<uint32_t>(random()), plan.fade});
      bench.wait();
    }
  }
  const Faults faults = bench.take_faults();
  print(text("  {:36}{}\n", test.name, faults.count == 0 ? "ok" : text("FAILED, wrong reads: {}", faults.count)));
  for (unsigned i = 0; i < Faults::kKept && i < faults.count; ++i) print(describe_fault(faults.first[i], bench));
  return faults.count == 0;
}

bool test_gpu(CUdevice device, const Plan& plan) {
  std::array<char, 256> name{};
  CUcontext context = nullptr;
  must(cuDeviceGetName(name.data(), name.size(), device), "name the GPU");
  must(cuDevicePrimaryCtxRetain(&context, device), "open a context");
  must(cuCtxSetCurrent(context), "open a context");
  const bool emulated = std::string_view(name.data()).find("emulated") != std::string_view::npos;
  const Bench bench(device, plan.bytes == 0 && emulated ? kBytesOnEmulator : plan.bytes);
  bool passed = true;
  for (uint64_t pass = 1; pass <= plan.passes; ++pass) {
    print(text("GPU {}, {}: {} KiB at {:#x}, pass {} of {}\n", device, ascii(name.data()), bench.bytes() / kKiB,
               bench.all().address, pass, plan.passes));
    std::mt19937 random(pass);
    for (const Test& test : tests()) passed = run_test(test, bench, plan, random) && passed;
  }
  must(cuDevicePrimaryCtxRelease(device), "close the context");
  return passed;
}

int run(const Arguments& arguments) {
  const Plan plan = read_plan(arguments);
  int count = 0;
  must(cuInit(0), "find a GPU");
  must(cuDeviceGetCount(&count), "find a GPU");
  if (plan.device >= count) {
    throw Error(text("--device is \"{}\": there is no such GPU; use a number from 0 to {}", *plan.device, count - 1));
  }
  bool passed = true;
  for (int device = 0; device < count; ++device) {
    if (plan.device.value_or(device) == device) passed = test_gpu(device, plan) && passed;
  }
  print(passed ? "No fault found.\n" : "Memory is faulty.\n");
  return passed ? 0 : 1;
}

}  // namespace
}  // namespace fargpu::tools::memtest

int main(int argc, char** argv) {
  using namespace fargpu::tools;
  return fargpu::run_command_line(argc, argv,
                                  {.name = "fargpu memtest", .options = memtest::options(), .run = memtest::run});
}
