#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "common/text.h"
#include "examples/nas/ranks.h"
#include "tests/support/test_daemon.h"

namespace fargpu::test {
namespace {

using testing::HasSubstr;
using Words = std::vector<std::string>;

Words words_of(const std::string& line) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// With more than one rank, mpirun keeps to shared memory and loopback. It runs as root too, and on few cores, and
// ends a failed job at once.
Outcome run_nas(int ranks, const std::string& launcher, const std::string& command,
                const Environment& environment = {}) {
  Words words = ranks == 1 ? Words()
                           : words_of(text("mpirun --allow-run-as-root --oversubscribe --bind-to none --mca plm "
                                           "isolated --mca pml ob1 --mca btl self,vader "
                                           "--mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo "
                                           "--mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0 -n {}",
                                           ranks));
  words.push_back(built("bin/fargpu"));
  for (const std::string& word : words_of("run " + launcher + " --")) words.push_back(word);
  Words program = words_of(command);
  program.front() = built("bin/" + program.front());
  words.insert(words.end(), program.begin(), program.end());
  return run(words, environment);
}

// The printed figure is held against the official one here too, apart from the program's own verdict.
void expect_class_s(const Outcome& outcome, const std::string& layout) {
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  for (const char* words : {"class S: verified\n", "\nTime: ", "\nMop/s: "}) EXPECT_THAT(outcome.out, HasSubstr(words));
  EXPECT_THAT(outcome.out, HasSubstr(layout));
  const std::string last_step = "Step  6  checksum";
  if (const size_t at = outcome.out.find(last_step); at != std::string::npos) {
    const Words figures = words_of(outcome.out.substr(at + last_step.size()));
    EXPECT_NEAR(std::stod(figures.at(0)), 5.542683411902e+02, 5e-10);
    EXPECT_NEAR(std::stod(figures.at(1)), 4.932597244941e+02, 5e-10);
  } else {
    EXPECT_NEAR(std::stod(words_of(outcome.out).at(1)), 0.5307707005734e-04, 5e-13);
  }
}

class Nas : public testing::TestWithParam<std::string> {};

TEST_P(Nas, OneProcessVerifiesOnOneGpu) {
  expect_class_s(run_nas(1, "--emulate", GetParam() + " --class S"), "Slabs: 1, ranks: 1");
}

TEST_P(Nas, OneProcessVerifiesOnSeveralGpus) {
  expect_class_s(run_nas(1, "--emulate=5", GetParam()), "Slabs: 4, ranks: 1");
}

// Each rank reaches only one of the daemons.
TEST_P(Nas, TwoRanksVerifyOnTwoDaemons) {
  TestDaemon first;
  TestDaemon second;
  const std::string servers = text("--spread --servers {},{}", to_string(first.address()), to_string(second.address()));
  expect_class_s(run_nas(2, servers, GetParam()), "Slabs: 2, ranks: 2, sharing: each, overlap: yes");
  for (TestDaemon* daemon : {&first, &second}) EXPECT_TRUE(daemon->logs(" serves "));
}

TEST_P(Nas, OneRankFunnelsForItsNodeToTwoDaemons) {
  const TestDaemon first;
  const TestDaemon second;
  const std::string servers = text("--servers {},{}", to_string(first.address()), to_string(second.address()));
  expect_class_s(run_nas(2, servers, GetParam() + " --sharing=Funnel --overlap off"),
                 "ranks: 2, sharing: funnel, overlap: no");
}

// The idle emulator runs no kernel.
TEST_P(Nas, AWrongResultFails) {
  const Outcome outcome = run_nas(1, "--emulate", GetParam(), {{"FARGPU_EMULATOR_IDLE", "1"}});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("class S: WRONG"));
}

TEST_P(Nas, NamesBadOptions) {
  for (const auto& [options, words] : {std::pair{"--class C", "--class is \"C\": use S, W, A or B"},
                                       {"--class", "needs a value"},
                                       {"--gpus 3", "3 GPUs do not divide the grid of class S"},
                                       {"--gpus 128", "use a power of two up to"},
                                       {"--gpus 2", "the number of visible GPUs is 1"},
                                       {"--size 1", "there is no option"}}) {
    const Outcome outcome = run_nas(1, "--emulate", text("{} {}", GetParam(), options));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
  }
}

INSTANTIATE_TEST_SUITE_P(Benchmark, Nas, testing::Values("nas_ft", "nas_mg"),
                         [](const auto& one) { return one.param; });

TEST(NasRanks, TakeTheGpusThatTheySeeInTurn) {
  const auto devices_for = [](const std::vector<double>& views, int devices) {
    std::string chosen;
    for (int slab = 0; slab < std::ssize(views); ++slab) chosen += std::to_string(device_in_turn(views, slab, devices));
    return chosen;
  };
  EXPECT_EQ(devices_for({7, 7, 7, 7}, 4), "0123");  // One list of remote GPUs.
  EXPECT_EQ(devices_for({7, 7, 7, 7}, 3), "0120");
  EXPECT_EQ(devices_for({7, 7, 9, 9}, 2), "0101");  // Two nodes' own, with the ranks in blocks.
  EXPECT_EQ(devices_for({7, 9, 7, 9}, 2), "0011");  // With the ranks dealt round.
}

// Then each slab has two planes, and every level but the top is whole.
TEST(NasMg, VerifiesWithTheMostSlabs) {
  expect_class_s(run_nas(1, "--emulate", "nas_mg --gpus 16 --device 0"), "Slabs: 16");
}

TEST(NasMg, NamesARankCountThatDoesNotDivideTheGrid) {
  const Outcome outcome = run_nas(3, "", "nas_mg");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("3 ranks do not divide the grid of class S into slabs"));
}

// An emulated GPU's memory is its worker's, which the limit covers.
TEST(NasFt, NamesTooLittleGpuMemory) {
  const Outcome outcome = run({"prlimit", "--data=1000000000", built("bin/fargpu"), "run", "--emulate", "--",
                               built("bin/nas_ft"), "--class=B"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("too little GPU memory: an array needs 512 MiB"));
}

}  // namespace
}  // namespace fargpu::test
