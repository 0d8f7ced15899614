// Programs built with CUDA 12 and with CUDA 13, against daemons with old and new drivers.
#include <gmock/gmock.h>

#include <iterator>
#include <set>
#include <sstream>

#include "tests/support/test_daemon.h"

namespace fargpu::test {
namespace {

using testing::HasSubstr;
using testing::MatchesRegex;
using Words = std::vector<std::string>;

std::string program(const std::string& name) { return built("tests/versions/" + name); }

Outcome launch(const TestDaemon& daemon, const Words& words) {
  Words command{built("bin/fargpu"), "run", "--servers", to_string(daemon.address()), "--"};
  command.insert(command.end(), words.begin(), words.end());
  return run(command, {{"LD_LIBRARY_PATH", std::nullopt}});
}

TestDaemon daemon_with_driver(const char* version) {
  return TestDaemon({"--emulate"}, {{"FARGPU_EMULATOR_DRIVER_VERSION", version}});
}

void expect_output(const Outcome& outcome, const std::string& out) {
  EXPECT_EQ(outcome.out, out);
  EXPECT_EQ(outcome.err, "");
  EXPECT_EQ(outcome.status, 0);
}

Words words_of(const std::string& output) {
  std::istringstream stream(output);
  return {std::istream_iterator<std::string>(stream), {}};
}

// A program that prints, for each of its arguments, the version of the runtime that opens under that name, or 0.
std::string make_prober(const TempFolder& folder, const std::string& runtime) {
  const Outcome outcome = run({"cc", "-o", folder / "prober", "-xc", "-", "-xnone", "-Wl,--no-as-needed",
                               built(runtime), "-Wl,-rpath-link," + built("lib")},
                              {}, R"(
    #include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char** names) {
      for (int i = 1; i < count; ++i) {
        int version = 0;
        void* library = dlopen(names[i], RTLD_NOW);
        if (library) ((int (*)(int*))dlsym(library, "cudaRuntimeGetVersion"))(&version);
        printf("%d ", version / 1000);
      }
    })");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return folder / "prober";
}

bool system_has(const std::string& library) {
  return run({"/sbin/ldconfig", "-p"}).out.find(library + " ") != std::string::npos;
}

TEST(Versions, AProgramOfCuda13FindsCuda12OnlyWhereItIsInstalled) {
  if (system_has("libcudart.so.12")) GTEST_SKIP() << "CUDA 12 is installed";
  const TempFolder folder;
  const std::string installed = folder.write("libcudart.so.12", "");
  expect_output(launch(TestDaemon(), {make_prober(folder, "lib/libcudart.so.13"), "libcudart.so.12", "libcudart.so.13",
                                      "libcudart.so", installed}),
                "0 13 13 12 ");
}

TEST(Versions, AProgramOfCuda12FindsCuda13OnlyWhereItIsInstalled) {
  const TempFolder folder;
  const std::string installed = folder.write("libcudart.so.13", "");
  expect_output(launch(TestDaemon(), {make_prober(folder, "lib/cuda12/libcudart.so.12"), "libcudart.so.12",
                                      "libcudart.so", folder / "absent/libcudart.so.13", "libcudart.so.13", installed}),
                system_has("libcudart.so.13") ? "12 12 0 13 13 " : "12 12 0 0 13 ");
}

// The program is linked against a library that has CUDA 12's soname and version, and that is gone when it runs.
TEST(Versions, Cuda12sCublasIsTheServers) {
  if (read_file(built("lib/libcublas.so.13")).empty()) GTEST_SKIP() << "fargpu is built without cuBLAS";
  const TempFolder folder;
  const std::string script = "-Wl,--version-script=" + folder.write("map", "libcublas.so.12 { global: *; };");
  ASSERT_EQ(run({"cc", "-shared", "-o", folder / "vendor.so", "-Wl,-soname,libcublas.so.12", script, "-xc", "-"}, {},
                "void cublasCreate_v2() {} void cublasSnrm2_v2() {}")
                .status,
            0);
  const Outcome compiled = run({"cc", "-o", folder / "norm", "-xc", "-", "-xnone", folder / "vendor.so",
                                built("lib/cuda12/libcudart.so.12"), "-Wl,-rpath-link," + built("lib")},
                               {}, R"(
    #include <stdio.h>
    int cudaMalloc(), cudaMemcpy(), cublasCreate_v2(), cublasSnrm2_v2();
    int main() {
      float sides[] = {3, 4}, norm = 0;
      void *device, *handle;
      if (cudaMalloc(&device, sizeof sides) || cudaMemcpy(device, sides, sizeof sides, 1)) return 1;
      if (cublasCreate_v2(&handle) || cublasSnrm2_v2(handle, 2, device, 1, &norm)) return 2;
      printf("%g", norm);
    })");
  ASSERT_EQ(compiled.status, 0) << compiled.err;
  expect_output(launch(TestDaemon(), {folder / "norm"}), "5");
  const Outcome checked = run({built("bin/fargpu"), "check", folder / "norm"});
  EXPECT_EQ(checked.status, 0);
  EXPECT_THAT(checked.out, HasSubstr("libcublas.so.12: 2 functions\n"));
}

TEST(Versions, SeparateFilesAreLinkedOnTheServer) {
  expect_output(launch(TestDaemon(), {program("separate13")}), "128\n");
}

TEST(Versions, AProgramTooNewForTheDriverNamesBothVersions) {
  const Outcome outcome = launch(daemon_with_driver("12080"), {program("separate13")});
  EXPECT_EQ(outcome.out, "cudaErrorInsufficientDriver\n");
  EXPECT_THAT(outcome.err, MatchesRegex("fargpu: [^\n]*built with CUDA 13,[^\n]* CUDA 12.8;[^\n]*\n"));
}

#ifdef CUDART12_LIBRARY
const std::string kVendorRuntime = CUDART12_LIBRARY;
#else
const std::string kVendorRuntime;
#endif

class Cuda12 : public testing::Test {
 protected:
  void SetUp() override {
    if (kVendorRuntime.empty()) GTEST_SKIP() << "there is no CUDA 12 nvcc; set CUDA12_HOME, or install micromamba";
  }
};

TEST_F(Cuda12, CasesPassBesideCuda13) {
  const TestDaemon daemon;
  const Words cases = words_of(launch(daemon, {program("static12")}).out);
  ASSERT_FALSE(cases.empty());
  const Environment preloaded{{"LD_PRELOAD", "libfargpu.so"},
                              {"LD_LIBRARY_PATH", built("lib")},
                              {"FARGPU_SERVERS", to_string(daemon.address())}};
  for (const std::string& name : cases) {
    SCOPED_TRACE(name);
    for (const char* form : {"static12", "shared12", "per_thread12"}) {
      SCOPED_TRACE(form);
      expect_output(launch(daemon, {program(form), name}), "passed\n");
    }
    expect_output(run({program("shared12"), name}, preloaded), "passed\n");
  }
  expect_output(launch(daemon, {program("separate12")}), "128\n");
  expect_output(launch(daemon, {program("separate13")}), "128\n");
}

TEST_F(Cuda12, RunsOnADriverOfCuda12) {
  const TestDaemon daemon = daemon_with_driver("12990");
  expect_output(launch(daemon, {program("separate12")}), "128\n");
  expect_output(launch(daemon, {program("shared12"), "kernels_run_and_the_version_is_12"}), "passed\n");
}

TEST_F(Cuda12, IsTooNewForADriverOfCuda11) {
  const Outcome outcome = launch(daemon_with_driver("11080"), {program("separate12")});
  EXPECT_EQ(outcome.out, "cudaErrorInsufficientDriver\n");
  EXPECT_THAT(outcome.err, MatchesRegex("fargpu: [^\n]*built with CUDA 12,[^\n]* CUDA 11.8;[^\n]*\n"));
}

TEST_F(Cuda12, PtxOfALaterMinorVersionNamesBothVersions) {
  const Outcome outcome = launch(daemon_with_driver("12040"), {program("separate12")});
  EXPECT_EQ(outcome.out, "cudaErrorUnsupportedPtxVersion\n");
  EXPECT_THAT(outcome.err, MatchesRegex("fargpu: [^\n]*PTX from CUDA 12.[89],[^\n]* CUDA 12.4;[^\n]*\n"));
}

TEST_F(Cuda12, EverySymbolOfTheVendorsRuntimeResolves) {
  const auto symbols = [](const std::string& path) {
    const Words words = words_of(run({"nm", "--dynamic", "--defined-only", "-j", path}).out);
    return std::set(words.begin(), words.end());
  };
  std::set<std::string> lacking = symbols(kVendorRuntime);
  ASSERT_GT(lacking.size(), 300);
  for (const std::string& ours : symbols(built("lib/cuda12/libcudart.so.12"))) lacking.erase(ours);
  // No header of CUDA 12 leads to these first versions.
  EXPECT_THAT(lacking, testing::Each(MatchesRegex("cuda(Signal|Wait)ExternalSemaphoresAsync(_ptsz)?@.*")));
}

TEST_F(Cuda12, CheckFindsNothingMissing) {
  for (const char* form : {"static12", "shared12"}) {
    const Outcome outcome = run({built("bin/fargpu"), "check", program(form)});
    EXPECT_EQ(outcome.status, 0) << outcome.out;
    EXPECT_THAT(outcome.out, HasSubstr("libcudart.so.12: "));
    EXPECT_THAT(outcome.out, testing::Not(testing::AnyOf(HasSubstr("unsupported"), HasSubstr("libcudart.so.13"))));
  }
}

}  // namespace
}  // namespace fargpu::test
