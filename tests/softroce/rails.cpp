#include "tests/softroce/rails.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

#include "common/text.h"

namespace fargpu::test {
namespace {

void shell(const std::string& command) {
  EXPECT_EQ(std::system(command.c_str()), 0) << command;  // NOLINT(bugprone-command-processor): our own words.
}

}  // namespace

uint64_t packets_received(const std::string& device) {
  const std::string folder = text("/sys/class/infiniband/{}/ports/1/hw_counters/", device);
  std::ofstream(folder + "lifespan") << 0;  // The kernel otherwise repeats its last answer for a while.
  uint64_t count = 0;
  EXPECT_TRUE(std::ifstream(folder + "rcvd_pkts") >> count) << folder;
  return count;
}

Fault Fault::loss(int rail, int percent) {
  return {text("for end in client server; do tc qdisc add dev ${{end}}{} root netem limit 99999 loss {}%; done", rail,
               percent),
          text("tc qdisc del dev client{0} root && tc qdisc del dev server{0} root", rail)};
}

Fault Fault::deafness(int rail) {
  return {text("tc qdisc add dev server{} root netem loss 100%", rail), text("tc qdisc del dev server{} root", rail)};
}

// The client's packets vanish, as in a cable. A veth would refuse them, and Soft-RoCE then offers the same one again
// without a pause, at times for most of a minute.
Fault Fault::port_down(int rail) {
  return {text("tc qdisc add dev client{0} root netem loss 100% && ip link set server{0} down", rail),
          text("tc qdisc del dev client{0} root && ip link set server{0} up && "
               "until grep -q ACTIVE /sys/class/infiniband/client{0}/ports/1/state; do sleep 0.05; done",
               rail)};
}

Fault::Fault(const std::string& cause, std::string cure) : cure_(std::move(cure)) { shell(cause); }

Fault::~Fault() { shell(cure_); }

}  // namespace fargpu::test
