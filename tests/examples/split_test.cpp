#include <gmock/gmock.h>

#include <sstream>

#include "common/text.h"
#include "tests/support/files.h"
#include "tests/support/process.h"

namespace fargpu::test {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;

class Split : public testing::TestWithParam<std::string> {
 protected:
  static Outcome run_example(std::vector<std::string> words, const Environment& environment = {}) {
    words.insert(words.begin(), {built("bin/fargpu"), "run", "--emulate=2", "--", built("bin/" + GetParam())});
    return run(words, environment);
  }
};

// The rows are a whole number neither of blocks nor of warps. However many passes there are, a row is uploaded once.
TEST_P(Split, EveryShareGivesThePlainResult) {
  const Outcome outcome = run_example({"--rows=2004", "--threads=3", "--share", "0, 25 %,1,0.9995,Model,dynamic"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  std::vector<std::string> lines;
  std::istringstream stream(outcome.out);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  const size_t row_bytes = sizeof(double) * (GetParam() == "gemv" ? 500 : 4);
  const auto fixed = [&](const char* share, size_t rows) {
    return AllOf(HasSubstr(share), HasSubstr(text("uploaded {} bytes", rows * row_bytes)), EndsWith("verified"));
  };
  const auto chosen = [](const char* how) { return AllOf(testing::StartsWith(how), EndsWith("verified")); };
  EXPECT_THAT(lines, testing::ElementsAre(HasSubstr("emulated"), HasSubstr("intensity"), fixed(" 0.0%", 2004),
                                          fixed(" 25.0%", 1503), fixed("100.0%", 0), fixed("100.0%", 1),
                                          chosen("model"), chosen("dynamic")));
}

// The idle emulator runs no kernel.
TEST_P(Split, AGpuThatSkipsItsPartFails) {
  const Outcome outcome = run_example({"--share=0.5"}, {{"FARGPU_EMULATOR_IDLE", "1"}});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("WRONG"));
}

TEST_P(Split, NamesABadShare) {
  for (const char* share : {"25", "-0.1", "nan", "half", ""}) {
    const Outcome outcome = run({built("bin/" + GetParam()), "--share", share});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("a percentage such as 25%"));
  }
}

// A whole y for each thread would take 2 GB.
TEST(Gemv, ATallMatrixNeedsOneResultForAllThreads) {
  const Outcome outcome = run({"prlimit", "--data=1500000000", built("bin/fargpu"), "run", "--emulate", "--",
                               built("bin/gemv"), "--rows=4000000", "--columns=1", "--threads=64", "--share=1"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, EndsWith("verified\n"));
}

INSTANTIATE_TEST_SUITE_P(Example, Split, testing::Values("gemv", "cmeans", "gaussian_mixture"),
                         [](const auto& one) { return one.param; });

}  // namespace
}  // namespace fargpu::test
