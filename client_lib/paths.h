// Paths, which carry copies from one worker straight to another.
#pragma once

#include <array>

#include "client_lib/copy.h"
#include "client_lib/signals.h"

namespace fargpu::client {

struct Path {
  uint64_t id = 0;
  Context* source = nullptr;
  Context* target = nullptr;
  std::array<Loan, protocol::PathPlan::kLanes> lanes;
};

// Opens one at the first use. Null if the servers cannot reach each other, which is said once.
std::shared_ptr<Path> find_path(Call& call, Context& source, Context& target);

// Queues both halves. `user` is the one of the two streams that stands for the program's.
CUresult copy_on_path(Call& call, Path& path, const Copy& request, Stream& from, Stream& to, Stream& user,
                      Context& asker);

// These take Client::mutex.
void on_path_ended(Client& client, const protocol::PathEnded& notice);
void end_paths(Client& client, const Session& lost);

}  // namespace fargpu::client
