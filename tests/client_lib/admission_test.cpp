#include "client_lib/admission.h"

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <thread>

#include "protocol/admission/handshake.h"
#include "tests/server/daemon/stand_in/stand_in.h"
#include "tests/support/relay.h"
#include "tests/support/sockets.h"

namespace fargpu::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr size_t kToServer = sizeof(admission::Hello) + sizeof(admission::Request);
constexpr size_t kToClient = sizeof(admission::Hello) + sizeof(admission::Verdict);

void expect_refusal(const ServerAddress& server, const std::string& key_file, Refusal cause, const std::string& words,
                    std::chrono::milliseconds patience = kPatience) {
  try {
    open_link(server, {.key_file = key_file}, patience);
    ADD_FAILURE() << "admitted, where the error should say: " << words;
  } catch (const AdmissionError& error) {
    const std::string line = error.what();
    EXPECT_EQ(error.cause(), cause) << line;
    EXPECT_THAT(line, HasSubstr(to_string(server)));
    EXPECT_THAT(line, HasSubstr(words));
    EXPECT_EQ(line.find('\n'), std::string::npos);
  }
}

// A server that says `words` to one client.
std::jthread saying(const Port& port, Bytes words) {
  return std::jthread([&port, words] {
    const Fd socket = port.accept();
    send_all(socket, words);
    receive_rest(socket);
  });
}

TEST(Admission, NamesAWrongName) {
  // No query can hold an empty label, so the resolver sends none.
  expect_refusal({"no..such"}, "", Refusal::kUnreachable, "does not resolve");
}

TEST(Admission, NamesARefusedPort) { expect_refusal(Port(-1).address(), "", Refusal::kUnreachable, "start fargpud"); }

TEST(Admission, GivesUpOnASilentServerAndOnOneThatTakesNoConnection) {
  const Port port(0);
  expect_refusal(port.address(), "", Refusal::kUnreachable, "did not answer within 0.2 s", 200ms);
  // That connection has filled the backlog.
  expect_refusal(port.address(), "", Refusal::kUnreachable, "timed out after 0.2 s", 200ms);
}

TEST(Admission, NamesAnotherService) {
  const Port port;
  const std::jthread server = saying(port, bytes_of("HTTP/1.1 400 Bad Request\r\n"));
  expect_refusal(port.address(), "", Refusal::kUnreachable, "is not fargpud");
}

TEST(Admission, NamesBothVersions) {
  const Port port;
  const admission::Preamble newer{.version = 77};
  const std::jthread server = saying(port, bytes_of(newer));
  expect_refusal(port.address(), "", Refusal::kVersion, text("version 77 and this client version {}", kWireVersion));
}

TEST(Admission, NamesEveryMismatchOfKeysAtBothEnds) {
  const StandInTree tree;
  TestDaemon keyed = tree.daemon({"--key-file", tree.key()});
  TestDaemon open = tree.daemon();
  const std::string other = tree.key("other");
  expect_refusal(keyed.address(), other, Refusal::kKey, "refused the key in " + other);
  expect_refusal(keyed.address(), "", Refusal::kKey, "needs a key");
  expect_refusal(keyed.address(), tree / "absent", Refusal::kKey, "absent does not exist");
  expect_refusal(open.address(), other, Refusal::kKey, "has no key, but this client has one");
  EXPECT_TRUE(keyed.logs("it has the wrong key") && keyed.logs("it has no key") && open.logs("this daemon has none"));
  EXPECT_EQ((keyed.log() + open.log()).find("serves"), std::string::npos);
}

TEST(Admission, TriesEachAddressOfAName) {
  const StandInTree tree;
  EXPECT_THAT(ask(*link_to({"localhost", tree.daemon().address().port})), HasSubstr("peer=127.0.0.1"));
}

TEST(Admission, AuthenticatesEveryConnectionWithoutSendingTheKey) {
  const StandInTree tree;
  const std::string key = tree.key();
  const TestDaemon daemon = tree.daemon({"--key-file", key});
  const Relay relay(daemon.address(), {.delay = 5ms, .record = true});
  const auto link = link_to(relay.address(), key);
  const auto asked = std::chrono::steady_clock::now();
  EXPECT_THAT(ask(*link), HasSubstr("driver="));
  EXPECT_GE(std::chrono::steady_clock::now() - asked, 10ms);
  EXPECT_GT(relay.connections(), 2U);
  EXPECT_GT(relay.bytes(Toward::kServer), relay.connections() * kToServer);

  const std::string secret = read_file(key).substr(0, 64);
  const Digest derived = sha256(std::as_bytes(std::span(secret)));
  for (size_t connection = 0; connection < relay.connections(); ++connection) {
    for (const Toward direction : {Toward::kServer, Toward::kClient}) {
      const std::string seen = relay.recorded(direction, connection);
      EXPECT_TRUE(seen.starts_with("\211fargpu\n"));
      EXPECT_EQ(seen.find(secret.substr(0, 16)), std::string::npos);
      EXPECT_EQ(seen.find(std::string(derived.begin(), derived.end())), std::string::npos);
    }
  }

  // A server that repeats the real one's words does not hold the key.
  const std::string words = relay.recorded(Toward::kClient, 0);
  const Port port;
  const std::jthread server = saying(port, std::as_bytes(std::span(words)));
  expect_refusal(port.address(), key, Refusal::kKey, "did not prove that it holds the key");
}

TEST(Admission, FailsWhereverTheHandshakeIsCutOrChanged) {
  const StandInTree tree;
  const std::string key = tree.key();
  const TestDaemon daemon = tree.daemon({"--key-file", key});
  for (const auto& [direction, size] : {std::pair(Toward::kServer, kToServer), {Toward::kClient, kToClient}}) {
    for (size_t offset = 0; offset < size; offset += 9) {
      Relay relay(daemon.address());
      relay.cut_after(direction, offset);
      expect_refusal(relay.address(), key, Refusal::kUnreachable, "closed the connection");
      Relay corrupting(daemon.address());
      corrupting.corrupt_after(direction, offset);
      EXPECT_THROW(link_to(corrupting.address(), key), AdmissionError) << offset;
    }
  }
  EXPECT_TRUE(eventually([&] { return daemon.workers().empty(); }));
}

TEST(Admission, AWorkerDoesNotWaitForAClientThatLeftBetweenConnections) {
  const StandInTree tree;
  TestDaemon daemon = tree.daemon();
  const Relay relay(daemon.address(), {.record = true});
  ask(*link_to(relay.address()));
  // Without a key, what a client said on its first connection can be said again.
  const std::string words = relay.recorded(Toward::kServer, 0);
  const Fd socket = dial(daemon.address());
  send_all(socket, std::as_bytes(std::span(words)));
  shutdown(socket.get(), SHUT_WR);
  EXPECT_TRUE(daemon.logs("the client left while the link was being set up")) << daemon.log();
}

TEST(Admission, NamesSettingsOfTlsThatExcludeEachOther) {
  const StandInTree tree;
  const std::string key = tree.key();
  const auto refusal = [](const TestDaemon& daemon, const std::string& key_file, admission::TlsChoice tls) {
    try {
      admission::Dialer(daemon.address(), key_file, {tls}, kPatience).open();
    } catch (const AdmissionError& error) {
      return std::string(error.what());
    }
    return std::string("admitted");
  };
  TestDaemon always = tree.daemon({"--key-file", key, "--tls", "always"});
  EXPECT_THAT(refusal(always, key, admission::TlsChoice::kNever), HasSubstr("the server requires TLS"));
  EXPECT_THAT(link_to(always.address(), key)->traits().why, HasSubstr("TLS 1.3"));
  EXPECT_THAT(refusal(tree.daemon({"--key-file", key, "--tls", "never"}), key, admission::TlsChoice::kAlways),
              HasSubstr("the client requires TLS"));
  EXPECT_THAT(refusal(tree.daemon(), "", admission::TlsChoice::kAlways), HasSubstr("TLS needs a key"));

  const Port port;
  const admission::Hello released = admission::make_hello(Key::load(key));
  const std::jthread server = saying(port, bytes_of(released));
  EXPECT_THAT([&] { admission::Dialer(port.address(), key, {admission::TlsChoice::kAlways}, kPatience).open(); },
              testing::ThrowsMessage<AdmissionError>(HasSubstr("too old for TLS")));
}

TEST(Admission, AnInvitationAdmitsToOneSessionUnderOneNumber) {
  const StandInTree tree;
  const std::string key = tree.key();
  const TestDaemon daemon = tree.daemon({"--key-file", key});
  const ClientSettings settings{.transport = TransportChoice::kTcp, .key_file = key};
  const Admitted host = open_session(daemon.address(), settings, {}, kPatience);
  const Admitted other = open_session(daemon.address(), settings, {}, kPatience);
  const auto visit = [](const admission::Invitation& invitation) {
    return admission::Dialer(invitation, {}, kPatience).join();
  };
  const admission::Invitation invitation = host.dialer->invite(7);
  EXPECT_TRUE(visit(invitation).socket);

  admission::Invitation forged = invitation;
  forged.number = 8;
  EXPECT_THROW(visit(forged), AdmissionError);
  forged = invitation;
  forged.session = other.dialer->invite(7).session;
  EXPECT_THROW(visit(forged), AdmissionError);
  EXPECT_THAT(ask(*host.link), HasSubstr("driver="));
}

}  // namespace
}  // namespace fargpu::test
