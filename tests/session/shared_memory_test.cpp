// What mapped and managed memory cost, and where they end. tests/cases/shared_memory.cu has their behaviour.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/personality.h>

#include "common/bytes.h"
#include "tests/session/client.h"
#include "tests/support/relay.h"

namespace fargpu::test {
namespace {

struct SceneTraffic {
  uint64_t up;
  uint64_t down;
  std::string report;
};

SceneTraffic traffic_of_scene(const std::string& name, int steps) {
  const TestDaemon daemon;
  const Relay relay(daemon.address());
  const Outcome outcome =
      play(name, client_of(to_string(relay.address()), {{"FARGPU_REPORT", "1"}, {"STEPS", std::to_string(steps)}}));
  EXPECT_EQ(outcome.out, "passed\n") << outcome.err;
  return {relay.bytes(Toward::kServer), relay.bytes(Toward::kClient), outcome.err};
}

// Each scene has 4 MiB of memory.
void expect_small_steps(const SceneTraffic& few, const SceneTraffic& more, uint64_t steps) {
  EXPECT_LT(more.up, few.up + steps * 1024);
  EXPECT_LT(more.down, few.down + steps * 1024);
  EXPECT_EQ(reported(more.report, "round trips") - reported(few.report, "round trips"), steps);
}

TEST(SharedMemory, PinnedMemoryThatNoKernelTouchesCausesNoTraffic) {
  const SceneTraffic few = traffic_of_scene("steps_beside_pinned_memory", 2);
  const SceneTraffic more = traffic_of_scene("steps_beside_pinned_memory", 12);
  expect_small_steps(few, more, 10);
  EXPECT_LT(more.up + more.down, kMiB);
  EXPECT_THAT(more.report, testing::Not(testing::HasSubstr("shared memory:")));
}

TEST(SharedMemory, ALeftoverAddressInATableSharesNoBuffer) {
  const SceneTraffic traffic = traffic_of_scene("steps_with_a_leftover_address", 3);
  EXPECT_LT(traffic.up, 5 * kMiB);
  EXPECT_THAT(traffic.report, testing::Not(testing::HasSubstr("shared memory:")));

  const TestDaemon daemon;
  const Outcome touched = play("touch_pinned_memory_through_a_table", client_of(to_string(daemon.address())));
  EXPECT_EQ(touched.out, "cudaSuccess 1\ncudaSuccess 1\ncudaErrorIllegalAddress 0\npassed\n");
  EXPECT_THAT(touched.err, testing::HasSubstr("call cudaHostGetDevicePointer on it first"));
}

TEST(SharedMemory, OnlyChangesTravelAndTheyAddNoRoundTrip) {
  const SceneTraffic few = traffic_of_scene("steps_on_a_word_of_managed_memory", 2);
  const SceneTraffic more = traffic_of_scene("steps_on_a_word_of_managed_memory", 12);
  expect_small_steps(few, more, 10);
  EXPECT_GT(reported(more.report, "shared memory"), 4 * kMiB);
}

TEST(SharedMemory, AnUnseenAddressFaultsUnlessAllIsShared) {
  const TestDaemon daemon;
  const auto touch = [&](const Environment& changes) {
    return play("touch_pinned_memory_unannounced", client_of(to_string(daemon.address()), changes));
  };
  const Outcome faulted = touch({});
  EXPECT_EQ(faulted.out, "cudaErrorIllegalAddress 0\npassed\n");
  EXPECT_THAT(faulted.err, testing::HasSubstr("set FARGPU_SHARE_ALL_PINNED=yes"));
  EXPECT_EQ(touch({{"FARGPU_SHARE_ALL_PINNED", "yes"}}).out, "cudaSuccess 5\npassed\n");
  const Outcome mapped = touch({{"FARGPU_TRANSPORT", "shm"}, {"FARGPU_REPORT", "1"}});
  EXPECT_EQ(mapped.out, "cudaSuccess 5\npassed\n");
  EXPECT_THAT(mapped.err, testing::Not(testing::HasSubstr("shared memory:")));
}

TEST(SharedMemory, RegisteredMemoryMovesIfTheWorkerHasItsAddress) {
  const int usual = ::personality(0xffffffff);
  if (::personality(usual | ADDR_NO_RANDOMIZE) < 0) GTEST_SKIP() << "address randomisation cannot be turned off";
  const TestDaemon daemon;
  const Outcome outcome = play("register_the_stack", client_of(to_string(daemon.address())));
  ::personality(usual);
  EXPECT_EQ(outcome.out, "moved\npassed\n") << outcome.err;
}

TEST(SharedMemory, PassesBetweenServers) {
  const TestDaemon first;
  const TestDaemon second;
  for (const char* transport : {"tcp", "shm"}) {
    const Outcome outcome = run(
        {built("tests/bin/cases"), "shared_memory_passes_between_devices_and_outlives_a_reset"},
        client_of(to_string(first.address()) + "," + to_string(second.address()), {{"FARGPU_TRANSPORT", transport}}));
    EXPECT_EQ(outcome.out, "passed\n") << transport << outcome.err << second.log();
  }
}

}  // namespace
}  // namespace fargpu::test
