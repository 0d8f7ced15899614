#include "tests/tools/study_tools.h"
#include "tools/gemm/break_even.h"

namespace fargpu::test {
namespace {

using testing::HasSubstr;
using tools::bandwidth::Product;

TEST(Gemm, TheGpuWinsFromTheSideAfterItsLastLoss) {
  const std::vector<Product> products{{false, 16, 2, 1, 3}, {false, 32, 2, 3, 3}, {false, 64, 2, 1, 3},
                                      {false, 96, 2, 1, 1}, {true, 16, 2, 1, 1},  {true, 32, 2, 1, 2}};
  EXPECT_EQ(break_even(products, false, &Product::gpu), 64);
  EXPECT_EQ(break_even(products, false, &Product::gpu_with_transfers), 96);
  EXPECT_EQ(break_even(products, true, &Product::gpu), 16);
  EXPECT_EQ(break_even(products, true, &Product::gpu_with_transfers), std::nullopt);
}

TEST(Gemm, JsonHasBothRoutinesAtEverySideAndVerdictsThatFollow) {
  EXPECT_EQ(
      read_by_python(tool_results({"gemm", "--emulate", "--time=0", "--json", "--min-size=7", "--max-size", " 33"}), R"(
found = json.load(sys.stdin)
for verdict in found["verdicts"]:
    last = [r for r in found["results"] if r["routine"] == verdict["routine"]][-1]
    gpu = "gpu_with_transfers" if verdict["transfers"] else "gpu"
    assert (verdict["gpu_wins_from"] is not None) == (last[gpu + "_gflops"] > last["cpu_gflops"])
    assert abs(last[gpu + "_gflops"] * last[gpu + "_microseconds"] * 1e3 / (2 * 33**3) - 1) < 1e-4
print(found["emulated"], len(found["verdicts"]), *[r["routine"][0] + str(r["side"]) for r in found["results"]]))"),
      "True 4 s7 s8 s12 s16 s24 s32 s33 d7 d8 d12 d16 d24 d32 d33\n");
}

TEST(Gemm, EveryFormatSaysThatTheGpuIsEmulated) {
  const TempFolder folder;
  const std::string table = tool_results({"gemm", "--emulate", "--time=0", "--max-size=1", "--plot", folder / "g.svg"});
  for (const char* words : {"not a GPU's", "\nDGEMM: with its data in place"}) EXPECT_THAT(table, HasSubstr(words));
  for (const char* words : {"not a GPU's", "with transfers"})
    EXPECT_THAT(labels_of(folder / "g.svg"), HasSubstr(words));
  EXPECT_EQ(read_by_python(tool_results({"gemm", "--emulate", "--time=0", "--max-size=16", "--csv"}),
                           "for row in csv.DictReader(sys.stdin): print(row['routine'], row['side'], row['gpu'])"),
            "sgemm 16 fargpu emulated GPU\ndgemm 16 fargpu emulated GPU\n");
}

TEST(Gemm, NamesWhatIsWrong) {
  EXPECT_THAT(tool_complaint({"gemm", "--min-size=9", "--max-size=8"}, 2), HasSubstr("above --max-size"));
  EXPECT_THAT(tool_complaint({"gemm", "--max-size=0"}, 2), HasSubstr("from 1 to 65536"));
  EXPECT_THAT(tool_complaint({"gemm", "--emulate", "--max-size=40000"}, 1), HasSubstr("too little GPU memory"));
  EXPECT_THAT(tool_complaint({"gemm", "--emulate", "--blas=libabsent.so"}, 1), HasSubstr("install OpenBLAS"));
  EXPECT_THAT(tool_complaint({"gemm", "--emulate", "--blas=libm.so.6"}, 1), HasSubstr("cblas_sgemm"));
  EXPECT_THAT(tool_complaint({"gemm", "--emulate", "--time=0", "--blas", built("tests/bin/libwrong_blas.so")}, 1),
              HasSubstr("wrong result of SGEMM at side 16"));
}

}  // namespace
}  // namespace fargpu::test
