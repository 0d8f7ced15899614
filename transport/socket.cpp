#include "transport/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace fargpu::transport {
namespace {

std::string describe_errno(int number) {
  if (number == 0 || number == EPIPE || number == ECONNRESET) return "the other end closed the connection";
  if (number == ETIMEDOUT) return "the other end stopped answering; check its host and the network";
  if (number == EBADMSG) return "encrypted data was altered on its way; check the network";
  if (number == EFAULT) return "a copy's host memory is not accessible; check its pointer and size";
  return text("the connection failed: {}", errno_text(number));
}

void set_option(int socket, int level, int name, int value) { ::setsockopt(socket, level, name, &value, sizeof value); }

iovec piece(Bytes bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

}  // namespace

SocketError::SocketError(int number) : Error(describe_errno(number)), number_(number) {}

void tune_socket(int socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  probe_socket(socket, std::chrono::seconds(10), std::chrono::seconds(5), std::chrono::seconds(30));
  // Timeouts left from the handshake would end an idle session.
  const timeval never{};
  for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO}) ::setsockopt(socket, SOL_SOCKET, name, &never, sizeof never);
}

void probe_socket(int socket, std::chrono::seconds idle, std::chrono::seconds interval, std::chrono::seconds silence) {
  // No TCP_USER_TIMEOUT: it also ends a connection whose reader is only paused, as in a debugger.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(idle.count()));
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(interval.count()));
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, static_cast<int>((silence - idle) / interval));
}

int poll_timeout(std::optional<Clock::time_point> deadline) {
  if (!deadline) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Clock::now());
  return static_cast<int>(std::max<int64_t>(left.count(), 0));
}

bool await(int descriptor, short events, std::optional<Clock::time_point> deadline) {
  for (;;) {
    pollfd watched{descriptor, events, 0};
    const int ready = ::poll(&watched, 1, poll_timeout(deadline));
    if (ready >= 0 || errno != EINTR) return ready != 0;
  }
}

void send_all(int socket, Bytes head, Bytes body) {
  while (!head.empty() || !body.empty()) {
    std::array pieces{piece(head), piece(body)};
    const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
    const ssize_t sent = body.empty() ? ::send(socket, head.data(), head.size(), MSG_NOSIGNAL)
                                      : ::sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) throw SocketError(errno);
    const size_t of_head = std::min<size_t>(sent, head.size());
    head = head.subspan(of_head);
    body = body.subspan(sent - of_head);
  }
}

size_t receive_some(int socket, MutableBytes into, int flags) {
  for (;;) {
    const ssize_t received = ::recv(socket, into.data(), into.size(), flags);
    if (received > 0) return received;
    if (received == 0) throw SocketError(0);
    if (errno == EAGAIN && (flags & MSG_DONTWAIT) != 0) return 0;
    if (errno != EINTR) throw SocketError(errno);
  }
}

void receive_all(int socket, MutableBytes into, std::optional<Clock::time_point> deadline) {
  while (!into.empty()) {
    if (deadline && !await(socket, POLLIN, deadline)) throw SocketError(ETIMEDOUT);
    into = into.subspan(receive_some(socket, into, 0));
  }
}

}  // namespace fargpu::transport
