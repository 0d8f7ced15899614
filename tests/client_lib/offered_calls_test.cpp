#include "client_lib/offered_calls.h"

#include <gtest/gtest.h>

#include "protocol/array_place.h"

namespace fargpu::client {
namespace {

using protocol::message_id;

TEST(OfferedCalls, AWorkerWithNoListHasThoseOfTheFirstRelease) {
  protocol::Decoder nothing;
  const auto calls = offered_calls(nothing);
  for (const char* name : {"AskClusters", "Launch", "LibraryCall", "cuMemAlloc_v2", "cuUserObjectRetain"}) {
    EXPECT_TRUE(calls.contains(message_id(name))) << name;
  }
  EXPECT_FALSE(calls.contains(message_id("cuArray3DCreate_v2")));
  EXPECT_FALSE(calls.contains(protocol::PlaceArray::kId));
}

TEST(OfferedCalls, AListIsTakenWholeOrRefused) {
  std::array<uint32_t, 3> list{2, 7, 9};
  protocol::Decoder whole(bytes_of(list));
  EXPECT_EQ(offered_calls(whole), (std::unordered_set<uint32_t>{7, 9}));
  list[0] = 3;
  protocol::Decoder cut(bytes_of(list));
  EXPECT_THROW(offered_calls(cut), protocol::ProtocolError);
}

}  // namespace
}  // namespace fargpu::client
