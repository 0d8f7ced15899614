#include "common/split.h"

#include <gmock/gmock.h>

namespace fargpu {
namespace {

using testing::ElementsAre;

TEST(Split, KeepsEmptyEntries) { EXPECT_THAT(split(":a::b", ':'), ElementsAre("", "a", "", "b")); }

TEST(Split, ASeparatorEndsAnEntry) {
  EXPECT_THAT(split("", ':'), ElementsAre());
  EXPECT_THAT(split(":", ':'), ElementsAre(""));
  EXPECT_THAT(split("a\nb\n", '\n'), ElementsAre("a", "b"));
}

}  // namespace
}  // namespace fargpu
