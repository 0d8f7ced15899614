#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tests/support/process.h"

namespace fargpu::test {
namespace {

using testing::HasSubstr;
using testing::Not;

Outcome memtest(const std::vector<std::string>& options, const Environment& environment = {}) {
  std::vector<std::string> command{built("bin/fargpu"), "memtest", "--emulate", "--size", "8k", "--fade", "0"};
  command.insert(command.end(), options.begin(), options.end());
  return run(command, environment);
}

size_t occurrences(const std::string& whole, const std::string& part) {
  size_t count = 0;
  for (size_t at = whole.find(part); at != std::string::npos; at = whole.find(part, at + 1)) ++count;
  return count;
}

TEST(Memtest, PassesGoodMemoryOnEachGpu) {
  const Outcome outcome = memtest({"--emulate=2"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, " ok\n"), 22);
  EXPECT_THAT(outcome.out, HasSubstr("GPU 1, fargpu emulated GPU: 8 KiB"));
}

// Word 1024 is one that the walking address bit visits, so that every pattern must see it.
TEST(Memtest, EveryPatternFindsAStuckBit) {
  for (const char* value : {"0", "1"}) {
    const Outcome outcome = memtest(
        {}, {{"FARGPU_EMULATOR_STUCK_BIT", std::to_string(1024 * 32 + 13)}, {"FARGPU_EMULATOR_STUCK_AT", value}});
    EXPECT_EQ(outcome.status, 1) << outcome.err;
    EXPECT_EQ(occurrences(outcome.out, "FAILED"), 11) << outcome.out;
    EXPECT_THAT(outcome.out,
                HasSubstr(*value == '1' ? "(offset 0x1000): wrote 0x00000000, read 0x00002000, bad bits 13\n"
                                        : "(offset 0x1000): wrote 0xffffffff, read 0xffffdfff, bad bits 13\n"));
    EXPECT_EQ(occurrences(outcome.out, "bad bits 13\n"), occurrences(outcome.out, "bad bits"));
  }
}

TEST(Memtest, NamesBadInput) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{"--size", "12"}, "--size is \"12\""},
      {{"--passes", "0"}, "--passes is \"0\""},
      {{"--fade", "soon"}, "--fade is \"soon\""},
      {{"--device", "1"}, "there is no such GPU"},
      {{"--size", "1 TiB"}, "give a lower --size"}};
  for (const auto& [options, words] : cases) {
    const Outcome outcome = memtest(options);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
    EXPECT_THAT(outcome.out, Not(HasSubstr("No fault")));
  }
}

}  // namespace
}  // namespace fargpu::test
