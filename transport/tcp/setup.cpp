#include "transport/tcp/setup.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <vector>

#include "common/thread.h"
#include "transport/tcp/link.h"

namespace fargpu::transport::tcp {
namespace {

// Each stripe keeps a core busy at each end, and eight fill a 100 Gb/s link.
constexpr size_t kMostStripesByDefault = 8;
// Bounds the threads that a client can ask of a worker.
constexpr size_t kMostStripes = 64;

// The sockets after the first, by the number that the client sends on each.
enum Role : uint8_t { kControl, kLifeline, kFirstRail };

size_t socket_count(const Meeting& meeting) {
  const size_t stripes = meeting.stripes != 0 ? meeting.stripes : std::min(meeting.cores, kMostStripesByDefault);
  return kFirstRail + std::min(stripes, kMostStripes);
}

std::unique_ptr<Link> assemble(const Meeting& meeting, std::vector<Connection> dialled) {
  Sockets sockets{meeting.parley.take_socket(), std::move(dialled[kControl]), std::move(dialled[kLifeline])};
  std::move(dialled.begin() + kFirstRail, dialled.end(), std::back_inserter(sockets.rails));
  return make_link(std::move(sockets), meeting.why);
}

}  // namespace

std::unique_ptr<Link> connect(const Meeting& meeting) {
  std::vector<Connection> sockets(socket_count(meeting));
  std::vector<std::exception_ptr> errors(sockets.size());
  std::vector<std::thread> diallers;
  for (uint32_t role = 0; role < sockets.size(); ++role) {
    try {
      diallers.push_back(start_thread("fargpu-dial", [&, role] {
        try {
          sockets[role] = meeting.more_sockets();
          sockets[role].open(meeting.parley.deadline());
          sockets[role].send(bytes_of(role));
        } catch (...) {
          errors[role] = std::current_exception();
        }
      }));
    } catch (const std::exception& error) {
      errors[role] = std::make_exception_ptr(Error(text("cannot start a thread: {}", error.what())));
    }
  }
  for (std::thread& dialler : diallers) dialler.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  if (meeting.parley.hear<uint64_t>() != sockets.size()) Parley::reject_nonsense();
  return assemble(meeting, std::move(sockets));
}

std::unique_ptr<Link> accept(const Meeting& meeting) {
  std::vector<Connection> sockets(socket_count(meeting));
  for (size_t admitted = 0; admitted < sockets.size(); ++admitted) {
    Connection socket = meeting.more_sockets();
    socket.open(meeting.parley.deadline());
    uint32_t role = 0;
    socket.receive_all(mutable_bytes_of(role), meeting.parley.deadline());
    if (role >= sockets.size() || sockets[role]) Parley::reject_nonsense();
    sockets[role] = std::move(socket);
  }
  meeting.parley.say(uint64_t{sockets.size()});
  return assemble(meeting, std::move(sockets));
}

}  // namespace fargpu::transport::tcp
