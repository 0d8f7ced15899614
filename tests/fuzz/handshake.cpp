// The handshake, against the daemon's own door and the client's own dialer, on loopback. An input's first byte says
// which end gets the rest, and whether as it is or inside a handshake with the right proofs.
#include <fcntl.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "common/log.h"
#include "common/server_list.h"
#include "protocol/admission/application.h"
#include "protocol/admission/dialer.h"
#include "protocol/admission/errand.h"
#include "server/daemon/config.h"
#include "server/daemon/door.h"
#include "tests/fuzz/target.h"
#include "tests/support/files.h"
#include "tests/support/process.h"
#include "tests/support/sockets.h"

namespace fargpu::fuzz {
namespace {

using namespace admission;

enum Way : uint8_t { kToClient = 1, kProved = 2, kOperator = 4 };

// The daemon's workers are `true`, which CMakeLists.txt puts where it looks for them.
class Ends {
 public:
  Ends() {
    const std::string log_file = folder_.write("log", "");
    const int log_descriptor = ::open(log_file.c_str(), O_WRONLY | O_CLOEXEC);
    set_log_target("fargpud", log_descriptor);
    const std::string settings = folder_.write(
        "settings.toml",
        text("[tenants.user]\nkey_file = '{}'\nmax_clients = 2\n[tenants.staff]\nkey_file = '{}'\noperator = true\n",
             key_file(0), key_file(kOperator)));
    std::vector<std::string> words{"fargpud",     "--config",     settings, "--listen",  "127.0.0.1:0",
                                   "--emulate=4", "--cache-size", "0",      "--spare=no"};
    std::thread([words]() mutable {
      std::vector<char*> argv;
      argv.reserve(words.size());
      for (std::string& word : words) argv.push_back(word.data());
      run_command_line(static_cast<int>(argv.size()), argv.data(),
                       {.name = "fargpud", .options = daemon::options(), .run = [](const Arguments& arguments) {
                          daemon::serve(arguments);
                          return 0;
                        }});
      bug("the daemon goes on serving");
    }).detach();
    const std::string lead = "listening on ";
    std::string log;
    expect(test::eventually([&] { return (log = test::read_file(log_file)).find(lead) != std::string::npos; }),
           "the daemon starts");
    log.erase(0, log.find(lead) + lead.size());
    daemon_ = parse_listen_address(Input("the log", log.substr(0, log.find(' '))));
    ::dup2(Fd(::open("/dev/null", O_WRONLY | O_CLOEXEC)).get(), log_descriptor);
    // The daemon has taken these, and would only stop serving.
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_DFL);
  }

  // Returns what the daemon said, after its hello if the input is proved.
  std::string call_daemon(uint8_t way, Bytes input) const {
    const Fd socket = test::dial(daemon_);
    expect(static_cast<bool>(socket), "the daemon listens");
    if ((way & kProved) != 0) {
      const Hello ours = make_hello(key(way), kExtended);
      Hello theirs;
      expect(test::receive_all(socket, mutable_bytes_of(theirs)), "the daemon greets");
      const Transcript transcript(key(way), ours, theirs);
      const Request request = transcript.request(take<Token>(input));
      const Annex petition = annex_of(input);
      const std::string said = string_of(bytes_of(ours)) + string_of(bytes_of(request)) +
                               string_of(bytes_of(transcript.seal(request, petition))) + string_of(input);
      test::send_all(socket, bytes_in(said));
    } else {
      test::send_all(socket, input);
    }
    ::shutdown(socket.get(), SHUT_WR);
    return test::receive_rest(socket);
  }

  void answer_client(uint8_t way, Bytes input) const {
    const std::jthread server([&] {
      const Fd socket = port_.accept();
      test::send_all(socket, (way & kProved) != 0 ? bytes_in(proved_answer(socket, way, input)) : input);
      ::shutdown(socket.get(), SHUT_WR);
      test::receive_rest(socket);
    });
    try {
      const Dialled dialled = Dialer(port_.address(), key_file(way), {}, test::kPatience).open();
      expect((way & kProved) != 0, "a server without the key is refused");
      ordinal_of(dialled.reply, 1);
      gpu_of(dialled.reply, 1);
    } catch (const AdmissionError& error) {
      expect(std::string_view(error.what()).find_first_of("\n\r\x1b") == std::string::npos, "a refusal is one line");
    }
  }

 private:
  // Zeros stand for what the input lacks.
  template <class T>
  static T take(Bytes& input) {
    T value{};
    const size_t size = std::min(sizeof value, input.size());
    std::ranges::copy(input.first(size), mutable_bytes_of(value).begin());
    input = input.subspan(size);
    return value;
  }

  static Annex annex_of(Bytes content) {
    Annex annex;
    std::ranges::copy(content, annex.resize(content.size()).begin());
    return annex;
  }

  std::string proved_answer(const Fd& socket, uint8_t way, Bytes input) const {
    Application said{.ours = make_hello(key(way), kExtended)};
    test::send_all(socket, bytes_of(said.ours));
    test::receive_all(socket, mutable_bytes_of(said.theirs));
    test::receive_all(socket, mutable_bytes_of(said.request));
    const auto answer = take<Answer>(input);
    return said.reply(key(way), answer, random_secret(), annex_of(input));
  }

  const std::string& key_file(uint8_t way) const { return (way & kOperator) != 0 ? staff_file_ : user_file_; }
  const Key& key(uint8_t way) const { return (way & kOperator) != 0 ? staff_ : user_; }

  const test::TempFolder folder_;
  const std::string user_file_ = folder_.write("user.key", Key::generate());
  const std::string staff_file_ = folder_.write("staff.key", Key::generate());
  const Key user_ = Key::load(user_file_);
  const Key staff_ = Key::load(staff_file_);
  ServerAddress daemon_;
  const test::Port port_;
};

const Ends& ends() {
  static const Ends both;
  return both;
}

std::string seed_of(int way, Bytes head, const Annex& annex) {
  return static_cast<char>(way) + string_of(head) + string_of(annex.bytes());
}

}  // namespace

std::vector<std::string> make_seeds() {
  const Hello hello{.offer = {kHasKey | kExtended}};
  const Annex wish = Annex().put(Field::kWish, Wish{});
  const Seal seal{static_cast<uint32_t>(wish.bytes().size())};
  const Annex reply =
      Annex().put(Field::kTerms, Terms{1, 60}).put_text(kGpusField, "\2\1").put_text(Field::kReason, "no");
  const std::string greeting = string_of(bytes_of(hello));
  std::vector<std::string> seeds{
      seed_of(0, bytes_in(greeting + string_of(bytes_of(Request{})) + string_of(bytes_of(seal))), wish),
      seed_of(kToClient, bytes_in(greeting + string_of(bytes_of(Verdict{Answer::kAdmitted}))), {}),
      seed_of(kToClient | kProved, bytes_of(Answer::kAdmitted), reply),
      seed_of(kToClient | kProved, bytes_of(Answer::kRefused), reply)};
  for (uint32_t kind = Errand::kCompute; kind <= Errand::kEndLease; ++kind) {
    const Errand errand{.kind = static_cast<Errand::Kind>(kind), .gpus = 2, .lease = {"job"}, .tenant = {"user"}};
    for (const int way : {+kProved, kProved | kOperator}) {
      seeds.push_back(seed_of(way, bytes_of(Token{}), Annex(wish).put(kErrandField, errand)));
    }
  }
  const Annex status = Annex(wish).put(kErrandField, Errand{.kind = Errand::kStatus});
  const std::string answer = ends().call_daemon(kProved, bytes_in(seed_of(0, bytes_of(Token{}), status)).subspan(1));
  expect(answer.find("\"gpus\"") != std::string::npos, "a proved input reaches the daemon's desk");
  return seeds;
}

void try_input(Bytes input) {
  if (input.empty()) return;
  const auto way = static_cast<uint8_t>(input.front());
  if ((way & kToClient) != 0) return ends().answer_client(way, input.subspan(1));
  const std::string said = ends().call_daemon(way, input.subspan(1));
  if ((way & kProved) != 0 || said.size() <= sizeof(Hello)) return;
  expect(said.substr(sizeof(Hello)) == string_of(bytes_of(Verdict{Answer::kWrongKey})),
         "a caller without the key is told nothing else");
}

}  // namespace fargpu::fuzz
