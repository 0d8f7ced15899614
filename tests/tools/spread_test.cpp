#include "tests/tools/study_tools.h"

namespace fargpu::test {
namespace {

// No server is reached: the program only prints the list.
std::string list_for(const std::string& option, const Environment& job) {
  return tool_results(
      {"run", "--servers=127.0.0.1:1/0,[::1]:2,127.0.0.1:3", option, "--", "printenv", "FARGPU_SERVERS"}, job);
}

Environment mpi_rank(int rank, int ranks) {
  return {{"OMPI_COMM_WORLD_RANK", std::to_string(rank)}, {"OMPI_COMM_WORLD_SIZE", std::to_string(ranks)}};
}

TEST(Spread, ARankSeesTheListAsItIsUnlessAsked) {
  const std::string whole = "127.0.0.1:1/0,[::1]:2,127.0.0.1:3\n";
  EXPECT_EQ(list_for("--report=no", mpi_rank(1, 2)), whole);
  EXPECT_EQ(list_for("--spread", {{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "3"}}), whole);
}

TEST(Spread, SplitGivesEachEntryToSomeRankAndEachRankAnEntry) {
  EXPECT_EQ(list_for("--spread", mpi_rank(0, 2)), "127.0.0.1:1/0\n");
  EXPECT_EQ(list_for("--spread= Split", mpi_rank(1, 2)), "[::1]:2,127.0.0.1:3\n");
  std::string lists;
  for (int rank = 0; rank < 6; ++rank) lists += list_for("--spread", mpi_rank(rank, 6));
  EXPECT_EQ(lists, "127.0.0.1:1/0\n127.0.0.1:1/0\n[::1]:2\n[::1]:2\n127.0.0.1:3\n127.0.0.1:3\n");
}

TEST(Spread, RotateKeepsEveryEntryUnderEachLauncher) {
  Environment inside_slurm = mpi_rank(1, 3);
  inside_slurm.insert({{"SLURM_PROCID", "2"}, {"SLURM_STEP_NUM_TASKS", "3"}});
  for (Environment job : {inside_slurm, Environment{{"PMI_RANK", "1"}, {"PMI_SIZE", "3"}},
                          Environment{{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "3"}}}) {
    job["FARGPU_SPREAD"] = "rotate";
    EXPECT_EQ(list_for("--report=no", job), "[::1]:2,127.0.0.1:3,127.0.0.1:1/0\n");
  }
}

TEST(Spread, NamesBadValues) {
  EXPECT_THAT(tool_complaint({"run", "--spread=far", "true"}, 2), testing::HasSubstr("use split, rotate or no"));
  EXPECT_THAT(tool_complaint({"run", "--spread", "true"}, 2, mpi_rank(2, 2)),
              testing::HasSubstr("OMPI_COMM_WORLD_RANK"));
}

}  // namespace
}  // namespace fargpu::test
