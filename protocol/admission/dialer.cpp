#include "protocol/admission/dialer.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

namespace fargpu::admission {
namespace {

using Clock = std::chrono::steady_clock;
using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// False at the deadline. The host program's signals do not cut the wait short.
bool wait_for(const Fd& socket, int16_t event, Clock::time_point deadline) {
  for (;;) {
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd wanted{.fd = socket.get(), .events = event};
    const int ready = ::poll(&wanted, 1, static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX)));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

// A message this small fits a new socket's buffer. If it is lost, the next receive says so.
void send_small(const Fd& socket, Bytes message) {
  ::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

Addresses resolve(const Dialer& dialer, const ServerAddress& server, int flags) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = ::getaddrinfo(server.host.c_str(), std::to_string(server.port).c_str(), &hints, &found);
  if (error != 0) {
    dialer.fail(Refusal::kUnreachable,
                text("its name does not resolve ({}); check the spelling in FARGPU_SERVERS or --servers",
                     error == EAI_SYSTEM ? errno_text(errno) : ::gai_strerror(error)));
  }
  return {found, &freeaddrinfo};
}

}  // namespace

Dialer::Dialer(ServerAddress server, std::string key_file, const LinkPolicy& policy, std::chrono::milliseconds patience)
    : server_(std::move(server)), key_file_(std::move(key_file)), policy_(policy), patience_(patience) {
  try {
    if (!key_file_.empty()) key_ = Key::load(key_file_);
  } catch (const Error& error) {
    fail(Refusal::kKey, error.what());
  }
}

Dialer::Dialer(const Invitation& invitation, const LinkPolicy& policy, std::chrono::milliseconds patience)
    : server_{{invitation.host.begin(), std::ranges::find(invitation.host, '\0')},
              static_cast<uint16_t>(invitation.port)},
      key_file_("the invitation"),
      policy_{policy.tls, std::min(policy.resume_seconds, invitation.resume_seconds)},
      patience_(patience),
      guest_(invitation.number),
      session_(invitation.session) {
  const auto clients = static_cast<TlsChoice>(invitation.tls);
  if (clients == TlsChoice::kAlways || policy.tls == TlsChoice::kAuto) policy_.tls = clients;
  if (invitation.has_key != 0) key_ = Key(invitation.secret);
  if (guest_ == 0 || session_ == Token{}) fail(Refusal::kKey, "the invitation names no session");
  const Addresses address = resolve(*this, server_, AI_NUMERICHOST);
  address_size_ = address->ai_addrlen;
  std::memcpy(&address_, address->ai_addr, address_size_);
}

Dialled Dialer::open(const Annex& petition, std::chrono::milliseconds wait) {
  Dialled dialled{find_server()};
  session_ = shake_hands(dialled, petition, 0, wait);
  return dialled;
}

Dialled Dialer::join(uint32_t round) const {
  Dialled dialled;
  if (const int error = connect(dialled.socket); error != 0) fail_to_connect(error);
  shake_hands(dialled, {}, round, {});
  return dialled;
}

Invitation Dialer::invite(uint64_t number) const {
  Invitation invitation{.port = server_.port,
                        .has_key = key_ ? 1U : 0U,
                        .tls = static_cast<uint32_t>(policy_.tls),
                        .resume_seconds = policy_.resume_seconds,
                        .number = number,
                        .session = session_,
                        .secret = key_ ? guest_secret(*key_, session_, number) : Digest{}};
  ::getnameinfo(reinterpret_cast<const sockaddr*>(&address_), address_size_, invitation.host.data(),
                invitation.host.size(), nullptr, 0, NI_NUMERICHOST);
  return invitation;
}

void Dialer::fail(Refusal cause, std::string_view why_and_remedy) const {
  throw AdmissionError(cause, printable(text("cannot use the server {}: {}", to_string(server_), why_and_remedy)));
}

Fd Dialer::find_server() {
  const Addresses addresses = resolve(*this, server_, 0);
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    address_size_ = address->ai_addrlen;
    std::memcpy(&address_, address->ai_addr, address_size_);
    Fd socket;
    const int result = connect(socket);
    if (result == 0) return socket;
    // A refusal says more than the failure of an address that this node cannot use.
    if (error != ECONNREFUSED) error = result;
  }
  fail_to_connect(error);
}

int Dialer::connect(Fd& socket) const {
  socket.reset(::socket(address_.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) return errno;
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address_), address_size_) != 0 &&
      errno != EINPROGRESS) {
    return errno;
  }
  if (!wait_for(socket, POLLOUT, Clock::now() + patience_)) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  ::fcntl(socket.get(), F_SETFL, 0);
  return error;
}

void Dialer::fail_to_connect(int error) const {
  switch (error) {
    case ECONNREFUSED:
      fail(Refusal::kUnreachable,
           "the connection was refused; start fargpud there, or check its --listen address and port");
    case ETIMEDOUT:
      fail(Refusal::kUnreachable,
           text("the connection timed out after {} s; check that the node is up and that no firewall blocks the port",
                seconds()));
    case EMFILE:
      fail(Refusal::kUnreachable, "this process has too many open files; raise `ulimit -n`");
    default:
      fail(Refusal::kUnreachable, text("cannot connect ({}); check the address and the network", errno_text(error)));
  }
}

Token Dialer::shake_hands(Dialled& dialled, Annex petition, uint32_t round, std::chrono::milliseconds wait) const {
  const Fd& socket = dialled.socket;
  Deadline deadline = Clock::now() + patience_;
  const Hello ours = make_hello(key_, kExtended);
  send_small(socket, bytes_of(ours));
  const Hello theirs = receive_hello(socket, deadline);
  const Transcript transcript(key_, ours, theirs);
  const Request request = transcript.request(session_);
  std::string said(as_text(bytes_of(request)));
  if (theirs.is_extended()) {
    petition.put(Field::kWish, Wish{policy_, on_loopback() ? 1U : 0U, round, guest_});
    said.append(as_text(bytes_of(transcript.seal(request, petition)))).append(as_text(petition.bytes()));
  }
  send_small(socket, std::as_bytes(std::span(said)));

  deadline += wait;
  Verdict verdict;
  receive(socket, mutable_bytes_of(verdict), deadline);
  if (verdict.answer == Answer::kWrongKey) {
    fail(Refusal::kKey, text("it refused the key in {}; use a copy of the key file that fargpud was given", key_file_));
  }
  const auto require = [this](bool proved) {
    if (!proved) fail(Refusal::kKey, "it did not prove that it holds the key; check that this is the right server");
  };
  require(transcript.is_genuine(request, verdict));
  if (theirs.is_extended()) {
    Seal seal;
    receive(socket, mutable_bytes_of(seal), deadline);
    require(seal.size <= kLargestReply);
    Annex& reply = dialled.reply.emplace();
    receive(socket, reply.resize(seal.size), deadline);
    require(transcript.is_genuine(request, verdict, seal, reply));
    const Terms terms = reply.find<Terms>(Field::kTerms).value_or(Terms{});
    if (terms.encrypted != 0) dialled.secret = transcript.tls_secret(request);
    dialled.resume_seconds = std::min(terms.resume_seconds, policy_.resume_seconds);
  }
  heed(verdict.answer, dialled);
  return verdict.session;
}

Hello Dialer::receive_hello(const Fd& socket, Deadline deadline) const {
  Hello hello;
  receive(socket, mutable_bytes_of(hello.preamble), deadline);
  if (hello.preamble.magic != kMagic) {
    fail(Refusal::kUnreachable, "what answers there is not fargpud; check the host and the port");
  }
  if (hello.preamble.version != kWireVersion) {
    fail(Refusal::kVersion,
         text("it speaks protocol version {} and this client version {}; install the same fargpu release on both",
              hello.preamble.version, kWireVersion));
  }
  receive(socket, mutable_bytes_of(hello.offer), deadline);
  if (hello.has_key() && !key_) {
    fail(Refusal::kKey, "it needs a key; name a copy of its key file in FARGPU_KEY_FILE or --key-file");
  }
  if (!hello.has_key() && key_) {
    fail(Refusal::kKey,
         "it has no key, but this client has one; start fargpud with --key-file, or unset FARGPU_KEY_FILE");
  }
  if (!hello.is_extended() && policy_.tls == TlsChoice::kAlways) {
    fail(Refusal::kVersion, "it is too old for TLS, which this client requires; upgrade it, or set FARGPU_TLS to auto");
  }
  if (!hello.is_extended() && guest_ != 0) fail(Refusal::kVersion, "it is too old to link two servers; upgrade it");
  return hello;
}

void Dialer::heed(Answer answer, const Dialled& dialled) const {
  const std::optional<std::string> reason = dialled.reply ? dialled.reply->find_text(Field::kReason) : std::nullopt;
  switch (answer) {
    case Answer::kAdmitted:
      if (dialled.secret || policy_.tls != TlsChoice::kAlways) return;
      fail(Refusal::kKey, "it did not agree to TLS, which this client requires; check its --tls");
    case Answer::kAnswered:
      return;
    case Answer::kFull:
      fail(Refusal::kBusy,
           reason.value_or("it has as many clients as it admits; try again later, or raise its --max-sessions"));
    case Answer::kNoWorker:
      fail(Refusal::kBusy, reason.value_or("it could not start a worker; see fargpud's log"));
    case Answer::kNoSession:
      fail(Refusal::kEnded, "its worker ended while the link was being set up; see fargpud's log");
    default:
      fail(Refusal::kKey, reason.value_or("it refused this client; see fargpud's log"));
  }
}

void Dialer::receive(const Fd& socket, MutableBytes into, Deadline deadline) const {
  while (!into.empty()) {
    if (!wait_for(socket, POLLIN, deadline)) {
      fail(Refusal::kUnreachable, text("it took the connection but did not answer within {} s; check that the port "
                                       "is fargpud's and that fargpud is not stopped",
                                       seconds()));
    }
    const ssize_t size = ::recv(socket.get(), into.data(), into.size(), MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) continue;
    if (size <= 0) {
      fail(Refusal::kUnreachable,
           "it closed the connection during the handshake; check that the port is fargpud's, and see its log");
    }
    into = into.subspan(size);
  }
}

}  // namespace fargpu::admission
