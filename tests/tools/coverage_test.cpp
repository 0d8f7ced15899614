// The build's count of the functions that are served.
#include <gmock/gmock.h>

#include <sstream>

#include "tests/support/files.h"
#include "tests/support/process.h"

namespace fargpu::test {
namespace {

class Coverage : public testing::TestWithParam<std::string> {};

TEST_P(Coverage, IsAtLeast95Percent) {
  const std::string page = read_file(built("docs/functions.md"));
  const std::string label = "| `" + GetParam() + "` |";
  ASSERT_NE(page.find(label), std::string::npos);
  std::istringstream row(page.substr(page.find(label) + label.size(), 40));
  int served = 0;
  int counted = 0;
  char bar = 0;
  ASSERT_TRUE(row >> served >> bar >> counted);
  EXPECT_GT(counted, 280);
  EXPECT_GE(100 * served, 95 * counted) << served << " of " << counted;
}

TEST_P(Coverage, EachUnservedFunctionHasAReason) {
  std::istringstream rows(read_file(built("lib/fargpu/functions.tsv")));
  int explained = 0;
  for (std::string row; std::getline(rows, row);) {
    if (!row.starts_with(GetParam() + '\t') || row.find("\tunsupported\t") == std::string::npos) continue;
    EXPECT_NE(row.back(), '\t') << row << "is not in protocol/tables/unserved.table";
    ++explained;
  }
  EXPECT_GT(explained, 0);
}

INSTANTIATE_TEST_SUITE_P(Of, Coverage, testing::Values("libcuda.so.1", "libcudart.so.13"),
                         [](const auto& one) { return one.param.substr(0, one.param.find('.')); });

}  // namespace
}  // namespace fargpu::test
