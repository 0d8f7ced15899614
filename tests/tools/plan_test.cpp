#include <array>
#include <cmath>
#include <random>

#include "tests/tools/study_tools.h"
#include "tools/plan/model.h"

namespace fargpu::test {
namespace {

using testing::HasSubstr;
using tools::planning::Job;
using tools::planning::Machine;

// The CPU's ridge is at 100 / 20 = 5 flops for each byte. The GPU is fed at 1 / (1/20 + 1/5) = 4 GB/s, so its ridge is
// at 800 / 4 = 200, and at 800 / 100 = 8 with its data in place.
constexpr Machine kNode{.cpu_peak = 100, .cpu_memory = 20, .gpu_peak = 800, .gpu_memory = 100, .pcie = 5};

double share_at(const Machine& machine, double intensity) { return predict(machine, {intensity, 1e9}).cpu_share; }

TEST(Model, WithNoNetworkItGivesThePapersShareOnBothSidesOfEachRidge) {
  for (const double below_both : {0.01, 4.9, 5.0}) EXPECT_NEAR(share_at(kNode, below_both), 20.0 / 24, 1e-12);
  for (const double a : {5.1, 40.0, 199.0}) EXPECT_NEAR(share_at(kNode, a), 100 / (100 + 4 * a), 1e-12);
  for (const double above_both : {200.0, 201.0, 1e5}) EXPECT_NEAR(share_at(kNode, above_both), 1.0 / 9, 1e-12);
}

TEST(Model, TheRidgesMayComeInTheOtherOrder) {
  Machine weak = kNode;
  weak.gpu_peak = 8;  // Its ridge is at 2.
  EXPECT_NEAR(share_at(weak, 1.9), 20.0 / 24, 1e-12);
  for (const double a : {2.1, 4.9}) EXPECT_NEAR(share_at(weak, a), 20 * a / (20 * a + 8), 1e-12);
  EXPECT_NEAR(share_at(weak, 5.1), 100.0 / 108, 1e-12);
}

TEST(Model, OnlyANetworkThatIsSlowerThanPcieCounts) {
  Machine remote = kNode;
  remote.network = 6;
  EXPECT_NEAR(share_at(remote, 1), 20.0 / 24, 1e-12);
  remote.network = 20.0 / 19;  // The GPU is fed at 1 GB/s, and its ridge moves to 800.
  EXPECT_NEAR(share_at(remote, 1), 20.0 / 21, 1e-12);
  EXPECT_NEAR(share_at(remote, 799), 100.0 / 899, 1e-12);
  EXPECT_NEAR(share_at(remote, 801), 1.0 / 9, 1e-12);
}

TEST(Model, WaitsMoveWorkToTheCpuUntilItHasAll) {
  Machine slow = kNode;
  slow.wait_seconds = 1e-3;
  // The CPU alone takes 8 s, and the GPU 1 s and its waits.
  const auto best = predict(slow, {.intensity = 800, .bytes = 1e9, .waits = 2000});
  EXPECT_NEAR(best.cpu_share, 1.0 / 3, 1e-12);
  EXPECT_NEAR(best.seconds, 8.0 / 3, 1e-12);
  EXPECT_NEAR(best.gpu_alone, 3, 1e-12);
  EXPECT_EQ(predict(slow, {.intensity = 800, .bytes = 1e9, .waits = 9000}).cpu_share, 1);
}

TEST(Model, ManyPassesBalanceWithTheDataInPlace) {
  EXPECT_NEAR(predict(kNode, {7.9, 1e9, 1000}).cpu_share, 100.0 / 890, 1e-12);
  EXPECT_NEAR(predict(kNode, {8.1, 1e9, 1000}).cpu_share, 1.0 / 9, 1e-12);
}

TEST(Model, NoShareBeatsThePredictedOne) {
  std::mt19937_64 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](double most) { return std::pow(most, std::uniform_real_distribution()(random)); };
  for (int trial = 0; trial < 500; ++trial) {
    const Machine machine{up_to(1e3), up_to(200), up_to(1e5), up_to(4e3), up_to(60), up_to(60), up_to(1e3) / 1e6};
    const Job job{up_to(1e4) / 10, up_to(1e11), static_cast<uint64_t>(up_to(100)), static_cast<uint64_t>(up_to(1e4))};
    const double best = predict(machine, job).seconds;
    for (int percent = 0; percent <= 100; ++percent) {
      ASSERT_LE(best, seconds_at_share(machine, job, percent / 100.0) * (1 + 1e-12)) << trial;
    }
  }
}

// kNode, in version 1 of the format.
std::string profile_with(const std::string& old_words = "", const std::string& new_words = "") {
  std::string profile = R"(version = 1
name = "=<a> & \"b\""
cpu_single_gflops = 200
cpu_double_gflops = 100.0
cpu_memory_gb_per_s = 20
gpu_single_gflops = 3_800
gpu_double_gflops = 8e2
gpu_memory_gb_per_s = 100
pcie_gb_per_s = 5  # a comment
network_gb_per_s = inf
wait_us = 0
)";
  return profile.replace(profile.find(old_words), old_words.size(), new_words);
}

TEST(Plan, PredictsFromAProfileAsPeopleWriteIt) {
  const TempFolder folder;
  const std::string file =
      folder.write("p.toml", "\xef\xbb\xbf" + profile_with("pcie_gb_per_s = 5", " PCIe_GB_per_s=\" 5\"\r\n"));
  const std::string row =
      "r = next(csv.DictReader(sys.stdin)); print(r['cpu_share'], r['speedup_over_cpu'], r['name'])";
  EXPECT_EQ(read_by_python(tool_results({"plan", "--profile", file, "--intensity", "75 / 3", "--csv"}), row),
            "0.5 2 '=<a> & \"b\"\n");
  EXPECT_EQ(read_by_python(tool_results({"plan", "--profile", file, "--precision=Single", "--json"}),
                           "f = json.load(sys.stdin); print(f['gpu_sent_ridge'], f['predictions'][-1]['cpu_share'])"),
            "950 0.05\n");
  EXPECT_THAT(tool_results({"plan", "--profile", file, "--intensity=25", "--plot", folder / "p.svg"}),
              HasSubstr(" 50.0% "));
  for (const char* words : {"=<a> & \"b\"", "Rooflines", "this job"})
    EXPECT_THAT(labels_of(folder / "p.svg"), HasSubstr(words));
}

TEST(Plan, NamesABadProfilesLineAndValue) {
  const TempFolder folder;
  const std::vector<std::array<std::string, 3>> cases{
      {"version = 1", "", "it has no version"},
      {"version = 1", "version = 2\nnew_key = 1", "version = 2: this fargpu reads version 1"},
      {"= 20\n", "= -20\n", "line 5 has cpu_memory_gb_per_s = -20: use a number above 0"},
      {"= 20\n", "= inf\n", "cpu_memory_gb_per_s = inf"},
      {"= 20\n", "= true\n", "cpu_memory_gb_per_s = true"},
      {"= inf", "= 0", "line 10 has network_gb_per_s = 0"},
      {"= inf", "= '100 Gb/s'", "with no unit"},
      {"= inf", "= 12,5", "line 10 has network_gb_per_s = 12,5: not TOML"},
      {"wait_us = 0", "wait_us = nan", "wait_us = nan"},
      {"wait_us = 0", "wait_ms = 1", "wait_ms = 1: there is no such key"},
      {"wait_us = 0", "", "it lacks wait_us"},
      {"wait_us = 0", "wait_us = 0\nWait_us = 1", "twice"},
  };
  for (const auto& [from, to, words] : cases) {
    EXPECT_THAT(tool_complaint({"plan", "--profile", folder.write("p.toml", profile_with(from, to))}, 2),
                HasSubstr(words));
  }
  EXPECT_THAT(tool_complaint({"plan", "--profile", folder / "absent"}, 2), HasSubstr("No such file"));
  EXPECT_THAT(tool_complaint({"plan", "--profile", folder.path()}, 2), HasSubstr("Is a directory"));
}

TEST(Plan, NamesBadOptions) {
  for (const char* intensity : {"0", "-1/-2", "1/0", "nan", "much"}) {
    EXPECT_THAT(tool_complaint({"plan", std::string("--intensity=") + intensity}, 2),
                HasSubstr("like 40, 0.25 or 1/4"));
  }
  EXPECT_THAT(tool_complaint({"plan", "--size=0"}, 2), HasSubstr("some data"));
  EXPECT_THAT(tool_complaint({"plan", "--precision=half"}, 2), HasSubstr("single or double"));
  EXPECT_THAT(tool_complaint({"plan", "--profile=p", "--emulate"}, 2), HasSubstr("give only one"));
  EXPECT_THAT(tool_complaint({"plan"}, 2), HasSubstr("no server was given"));
}

TEST(Plan, AMeasuredProfileLoadsAgainAndIsNeverOverwritten) {
  const TempFolder folder;
  const std::string file = folder / "node.toml";
  const Words measuring{"plan", "--emulate", "--time=0", "--max-size=1m", "--json", "--save", file};
  const std::string figures =
      "f = json.load(sys.stdin); print([(k, v) for k, v in f.items() if k != 'predictions' and 'ridge' not in k])";
  const std::string measured = read_by_python(tool_results(measuring), figures);
  EXPECT_EQ(read_by_python(tool_results({"plan", "--profile", file, "--json"}), figures), measured);
  EXPECT_THAT(tool_results({"plan", "--profile", file}), HasSubstr("not a GPU's"));
  const std::string saved = read_file(file);
  EXPECT_THAT(tool_complaint(measuring, 2), HasSubstr("it exists"));
  EXPECT_EQ(read_file(file), saved);
}

}  // namespace
}  // namespace fargpu::test
