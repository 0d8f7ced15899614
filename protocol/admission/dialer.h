// The caller's side of the handshake, for a client and for a worker that was invited to another's session.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "common/error.h"
#include "common/fd.h"
#include "common/settings.h"
#include "protocol/admission/handshake.h"
#include "protocol/admission/invitation.h"
#include "protocol/admission/terms.h"

namespace fargpu {

enum class Refusal : uint8_t { kUnreachable, kKey, kVersion, kBusy, kEnded, kNoGpu };

// what() is one line: the server, the cause and the remedy.
class AdmissionError : public Error {
 public:
  AdmissionError(Refusal cause, const std::string& line) : Error(line), cause_(cause) {}

  Refusal cause() const { return cause_; }

 private:
  Refusal cause_;
};

namespace admission {

// A connection that has been through the handshake.
struct Dialled {
  Fd socket;                     // Blocking.
  std::optional<Digest> secret;  // For TLS, if the connection is to be encrypted.
  uint32_t resume_seconds = 0;
  std::optional<Annex> reply;  // Nothing from a daemon of release 0.1, which never saw the petition.
};

// Makes the connections of one session. Each gets `patience` to be made, and as much again for its handshake.
// Every function throws AdmissionError.
class Dialer {
 public:
  Dialer(ServerAddress server, std::string key_file, const LinkPolicy& policy, std::chrono::milliseconds patience);
  // For a guest, whose session is open. `policy` is its own daemon's, and the stricter of that and the client's counts.
  Dialer(const Invitation& invitation, const LinkPolicy& policy, std::chrono::milliseconds patience);

  // Asks for a new session, or for whatever else the petition says. The answer may take `wait` longer than usual.
  Dialled open(const Annex& petition = {}, std::chrono::milliseconds wait = {});
  // Goes to the address that opened the session, since a name may stand for several servers. From any thread.
  Dialled join(uint32_t round = 0) const;
  // Into the open session.
  Invitation invite(uint64_t number) const;

  bool on_loopback() const { return is_loopback(reinterpret_cast<const sockaddr&>(address_)); }
  [[noreturn]] void fail(Refusal cause, std::string_view why_and_remedy) const;

 private:
  using Deadline = std::chrono::steady_clock::time_point;

  // Tries the server's addresses in turn, and keeps the one that answers.
  Fd find_server();
  // Returns 0, with a blocking socket, or an errno value.
  int connect(Fd& socket) const;
  [[noreturn]] void fail_to_connect(int error) const;
  Token shake_hands(Dialled& dialled, Annex petition, uint32_t round, std::chrono::milliseconds wait) const;
  Hello receive_hello(const Fd& socket, Deadline deadline) const;
  void heed(Answer answer, const Dialled& dialled) const;
  void receive(const Fd& socket, MutableBytes into, Deadline deadline) const;
  double seconds() const { return std::chrono::duration<double>(patience_).count(); }

  ServerAddress server_;
  std::string key_file_;
  LinkPolicy policy_;
  std::chrono::milliseconds patience_;
  std::optional<Key> key_;
  uint64_t guest_ = 0;
  sockaddr_storage address_{};
  socklen_t address_size_ = 0;
  Token session_{};
};

}  // namespace admission
}  // namespace fargpu
