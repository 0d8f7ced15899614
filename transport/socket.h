// Stream sockets, as every transport needs them.
#pragma once

#include <chrono>
#include <optional>

#include "common/bytes.h"
#include "common/error.h"

namespace fargpu::transport {

using Clock = std::chrono::steady_clock;

class SocketError : public Error {
 public:
  // `number` is an errno value, or 0 for an orderly end.
  explicit SocketError(int number);

  int number() const { return number_; }

 private:
  int number_;
};

// No delay for small sends, and probes that give up on a silent host after 30 s.
void tune_socket(int socket);
// The kernel probes after `idle` and then at each `interval`, and gives up after `silence` in all.
void probe_socket(int socket, std::chrono::seconds idle, std::chrono::seconds interval, std::chrono::seconds silence);

// What poll() takes for this deadline, or for none.
int poll_timeout(std::optional<Clock::time_point> deadline);
// Waits for one of poll()'s `events`, or for an error. False if the deadline came first.
bool await(int descriptor, short events, std::optional<Clock::time_point> deadline = {});

// These throw SocketError.
void send_all(int socket, Bytes head, Bytes body = {});
// Returns 0 only if `flags` has MSG_DONTWAIT and nothing is there.
size_t receive_some(int socket, MutableBytes into, int flags);
void receive_all(int socket, MutableBytes into, std::optional<Clock::time_point> deadline = {});

}  // namespace fargpu::transport
