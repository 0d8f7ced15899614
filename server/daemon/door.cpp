// The daemon's one thread: accepts connections and leads each through the handshake.
#include "server/daemon/door.h"

// Boost 1.74's Asio uses std::exchange without including its header.
// clang-format off
#include <utility>
// clang-format on

#include <fcntl.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/read_until.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <chrono>
#include <csignal>
#include <cstring>
#include <list>
#include <map>
#include <memory>

#include "common/log.h"
#include "common/settings.h"
#include "protocol/admission/application.h"
#include "server/daemon/desk.h"
#include "server/daemon/status.h"
#include "server/event_log.h"
#include "server/handover_socket.h"

namespace fargpu::daemon {
namespace {

namespace asio = boost::asio;
using admission::Answer;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kHandshakeTime{5};
// With the default number of sessions, this stays within the usual limit of 1,024 descriptors.
constexpr size_t kMostCallers = 256;
// A real client has finished by now, so a caller this old gives way when there is no room for new ones.
constexpr std::chrono::seconds kGiveWayAfter{1};
constexpr std::chrono::milliseconds kRetryAccept{50};
// Of callers that wait for a lease or for room. One tenant cannot take all of the places.
constexpr size_t kMostWaiting = 256;
constexpr size_t kMostWaitingOfTenant = 192;
constexpr size_t kLongestHttpRequest = 8 * kKiB;

std::string shown(const tcp::endpoint& endpoint) {
  return to_string(ServerAddress{endpoint.address().to_string(), endpoint.port()});
}

// A connection that has not yet been admitted.
struct Caller {
  explicit Caller(asio::io_context& context) : socket(context), deadline(context) {}

  tcp::socket socket;
  asio::steady_timer deadline;
  tcp::endpoint peer;
  Clock::time_point arrival;
  admission::Application said;
  std::optional<admission::Errand> errand;
  admission::Arrival terms;
  TenantPtr tenant;   // Once it has proved its key.
  std::string bytes;  // A request for metrics, or an answer that may not fit the socket's buffer.
  bool refused = false;
};

using CallerPtr = std::shared_ptr<Caller>;

class Door {
 public:
  explicit Door(const Arguments& arguments) : arguments_(arguments), desk_(configure(arguments)) {}

  void serve() {
    listen(clients_, config().listen, "--listen");
    if (config().metrics) listen(scrapers_, *config().metrics, "--metrics");
    signals_.add(SIGHUP);
    announce();
    await_signal();
    desk_.tend_spare();
    context_.run();
  }

 private:
  using Step = void (Door::*)(const CallerPtr&);

  struct Entrance {
    tcp::acceptor acceptor;
    asio::steady_timer retry;
    Step first;
  };

  const Config& config() const { return desk_.config(); }

  void listen(Entrance& entrance, const Endpoint& where, const char* flag) {
    tcp::endpoint endpoint;
    std::memcpy(endpoint.data(), &where.address, where.size);
    try {
      entrance.acceptor = tcp::acceptor(context_, endpoint);
      entrance.acceptor.set_option(tcp::no_delay(true));  // Accepted sockets inherit it.
    } catch (const boost::system::system_error& error) {
      const bool taken = error.code() == asio::error::address_in_use;
      throw Error(text("cannot listen on {}: {}; {}", shown(endpoint), error.code().message(),
                       taken ? text("stop what listens there, or give {} another port", flag)
                             : text("give {} one of this node's addresses and a port above 1023", flag)));
    }
    accept(entrance);
  }

  void announce() const {
    const std::string address = shown(clients_.acceptor.local_endpoint());
    if (config().is_private) {
      ::dprintf(STDOUT_FILENO, "%s\n", address.c_str());
      return;
    }
    if (config().metrics) log("metrics are at http://{}/metrics", shown(scrapers_.acceptor.local_endpoint()));
    const std::vector<TenantSettings>& tenants = config().tenants;
    const std::string keys = tenants.size() > 1    ? text("with {} tenants", tenants.size())
                             : config().has_keys() ? "with a key"
                                                   : "without a key";
    const std::optional<Account>& account = tenants.front().account;
    log_event("listening", {{"address", address}},
              text("listening on {} {}; workers load {}{}", address, keys, config().assignment.driver,
                   account && tenants.size() == 1 ? " and run as " + account->name : ""));
  }

  void await_signal() {
    signals_.async_wait([this](error_code /*error*/, int signal) {
      desk_.reap();
      if (signal == SIGHUP) reload();
      if (signal == SIGTERM || signal == SIGINT) stop(signal);
      if (desk_.draining() && desk_.sessions().count() == 0) context_.stop();
      review();
      await_signal();
    });
  }

  void reload() {
    try {
      for (const TenantPtr& removed : desk_.reload(configure(arguments_, &config()))) give_notice(removed);
      log_event("reloaded", {}, "reloaded the settings");
    } catch (const Error& error) {
      log_event("reload_failed", {}, text("kept the old settings: {}", error.what()));
    }
    for (const CallerPtr& caller : std::list(waiting_)) {
      if (identify(*caller) == caller->tenant) continue;
      send(*caller, bytes_of(admission::Verdict{.answer = Answer::kWrongKey}));
      note_refusal(*caller, "its key was withdrawn while it waited");
      drop(caller);
    }
  }

  // The delay lets an operator undo a mistake in the file.
  void give_notice(const TenantPtr& tenant) {
    log_event("tenant_removed", {{"tenant", tenant->name()}},
              text("the tenant {} is gone; its clients and leases end in {} s, unless it is back by then",
                   tenant->name(), std::chrono::duration<double>(config().drain_timeout).count()));
    const auto notice = notices_.insert_or_assign(tenant, asio::steady_timer(context_, config().drain_timeout)).first;
    notice->second.async_wait([this, tenant](error_code error) {
      if (error) return;
      notices_.erase(tenant);
      desk_.evict(tenant);
      review();
    });
  }

  void stop(int signal) {
    const size_t clients = desk_.sessions().count();
    const bool at_once = signal == SIGINT || desk_.draining() || clients == 0 || config().drain_timeout.count() == 0;
    desk_.drain();
    if (at_once) {
      if (!config().is_private)
        log_event("stopping", {}, text("stopping on signal {} ({})", signal, ::strsignal(signal)));
      return context_.stop();
    }
    log_event("draining", {},
              text("stopping on signal {} ({}) once {} clients have finished, or in {} s", signal, ::strsignal(signal),
                   clients, std::chrono::duration<double>(config().drain_timeout).count()));
    drain_limit_.expires_after(config().drain_timeout);
    drain_limit_.async_wait([this](error_code /*error*/) { context_.stop(); });
  }

  void accept(Entrance& entrance) {
    if (callers_.size() >= kMostCallers) return make_room(entrance);
    const auto caller = std::make_shared<Caller>(context_);
    entrance.acceptor.async_accept(caller->socket, caller->peer, [this, caller, &entrance](error_code error) {
      if (error) {
        if (!std::exchange(starved_, true)) log("cannot accept connections: {}; raise `ulimit -n`", error.message());
        return make_room(entrance);
      }
      if (callers_.empty()) starved_ = false;
      start_clock(caller);
      (this->*entrance.first)(caller);
      accept(entrance);
    });
  }

  // New connections wait in the kernel's backlog meanwhile.
  void make_room(Entrance& entrance) {
    if (!callers_.empty() && Clock::now() - callers_.front()->arrival >= kGiveWayAfter) {
      const CallerPtr oldest = callers_.front();
      note_refusal(*oldest, "it had not finished the handshake, and others were waiting");
      drop(oldest);
      return accept(entrance);
    }
    entrance.retry.expires_after(kRetryAccept);
    entrance.retry.async_wait([this, &entrance](error_code /*error*/) { accept(entrance); });
  }

  void start_clock(const CallerPtr& caller) {
    callers_.push_back(caller);
    caller->arrival = Clock::now();
    caller->deadline.expires_after(kHandshakeTime);
    caller->deadline.async_wait([this, caller](error_code /*error*/) {
      if (!caller->socket.is_open() || std::ranges::count(callers_, caller) == 0 ||
          caller->deadline.expiry() > Clock::now()) {
        return;
      }
      note_refusal(*caller, text("it did not finish the handshake within {} s", kHandshakeTime.count()));
      drop(caller);
    });
  }

  void read_scrape(const CallerPtr& caller) {
    asio::async_read_until(caller->socket, asio::dynamic_buffer(caller->bytes, kLongestHttpRequest), "\r\n\r\n",
                           [this, caller](error_code error, size_t /*size*/) {
                             if (error || !caller->socket.is_open()) return drop(caller);
                             send_and_drop(caller, answer_scrape(caller->bytes, status_of(desk_, nullptr)));
                           });
  }

  void greet(const CallerPtr& caller) {
    caller->said.ours = admission::make_hello(config().tenants.front().key, admission::kExtended);
    send(*caller, bytes_of(caller->said.ours));
    receive(caller, mutable_bytes_of(caller->said.theirs.preamble), &Door::on_preamble);
  }

  void on_preamble(const CallerPtr& caller) {
    const admission::Preamble& preamble = caller->said.theirs.preamble;
    if (preamble.magic != admission::kMagic) return refuse(caller, "it is not a fargpu client");
    if (preamble.version != kWireVersion) {
      return refuse(
          caller,
          text("it speaks protocol version {} and this daemon version {}; install the same fargpu release on both",
               preamble.version, kWireVersion));
    }
    receive(caller, mutable_bytes_of(caller->said.theirs.offer), &Door::on_hello);
  }

  void on_hello(const CallerPtr& caller) {
    if (caller->said.ours.has_key() && !caller->said.theirs.has_key()) return refuse(caller, "it has no key");
    if (!caller->said.ours.has_key() && caller->said.theirs.has_key())
      return refuse(caller, "it has a key, and this daemon has none");
    receive(caller, mutable_bytes_of(caller->said.request), &Door::on_request);
  }

  void on_request(const CallerPtr& caller) {
    if (!caller->said.is_extended()) return on_all_said(caller);
    receive(caller, mutable_bytes_of(caller->said.seal), &Door::on_seal);
  }

  void on_seal(const CallerPtr& caller) {
    if (caller->said.seal.size > admission::kLargestPetition) return refuse(caller, "its request is too long");
    receive(caller, caller->said.petition.resize(caller->said.seal.size), &Door::on_all_said);
  }

  void on_all_said(const CallerPtr& caller) {
    caller->tenant = identify(*caller);
    if (!caller->tenant) {
      send(*caller, bytes_of(admission::Verdict{.answer = Answer::kWrongKey}));
      return refuse(caller, "it has the wrong key");
    }
    try {
      caller->terms = caller->said.agree(caller->tenant->settings().key, config().assignment.link,
                                         admission::is_loopback(*caller->peer.data()));
    } catch (const Error& error) {
      callers_.remove(caller);
      return conclude(caller, {.answer = Answer::kRefused,
                               .reply = admission::Annex().put_text(admission::Field::kReason, error.what()),
                               .reason = error.what()});
    }
    caller->errand = caller->said.petition.find<admission::Errand>(admission::kErrandField);
    caller->arrival = Clock::now();
    callers_.remove(caller);
    waiting_.push_back(caller);
    desk_.reap();
    // Those who came earlier go first, and the lease that this one ends may be what they wait for.
    review();
    if (caller->errand && caller->errand->kind == admission::Errand::kEndLease) review();
    if (std::ranges::count(waiting_, caller) == 0) return;
    // A client says nothing more before its verdict, so this is its leaving.
    caller->socket.async_wait(tcp::socket::wait_read, [this, caller](error_code /*error*/) {
      if (std::ranges::count(waiting_, caller) == 0) return;
      drop(caller);
      review();
    });
  }

  // Null if no tenant's key made its proofs.
  TenantPtr identify(const Caller& caller) const {
    for (const TenantPtr& tenant : desk_.tenants().current()) {
      if (caller.said.is_signed_with(tenant->settings().key)) return tenant;
    }
    return nullptr;
  }

  // Answers each caller that can be served by now, or can wait no longer.
  void review() {
    desk_.claims.clear();
    for (const CallerPtr& caller : std::list(waiting_)) {
      desk_.waiting = waiting_.size() - 1;
      const Decision decision =
          desk_.decide(caller->tenant, caller->said.request.session, caller->errand, shown(caller->peer));
      const Clock::time_point limit = caller->arrival + decision.patience;
      if (Clock::now() >= limit || (caller == waiting_.back() && is_one_too_many(*caller))) {
        conclude(caller, decision);
        continue;
      }
      if (decision.claim) desk_.claims.push_back(*decision.claim);
      if (caller->deadline.expiry() != limit) {
        caller->deadline.expires_at(limit);
        caller->deadline.async_wait([this](error_code error) {
          if (!error) review();
        });
      }
    }
    desk_.waiting = waiting_.size();
    desk_.tend_spare();
  }

  bool is_one_too_many(const Caller& caller) const {
    const size_t own = std::ranges::count(waiting_, caller.tenant, &Caller::tenant);
    return waiting_.size() > kMostWaiting || own > kMostWaitingOfTenant;
  }

  void conclude(const CallerPtr& caller, Decision decision) {
    waiting_.remove(caller);
    if (!decision.reason.empty()) {
      ++caller->tenant->totals.refusals;
      note_refusal(*caller, decision.reason);
    }
    const admission::Token token = decision.session != nullptr ? decision.session->token : caller->said.request.session;
    decision.reply.put(admission::Field::kTerms, caller->terms.terms);
    std::string answer = caller->said.reply(caller->tenant->settings().key, decision.answer, token, decision.reply);
    if (decision.session == nullptr) {
      start_clock(caller);
      return send_and_drop(caller, std::move(answer));
    }
    if (caller->said.request.session != token && caller->terms.terms.encrypted == 0 &&
        config().assignment.link.tls == admission::TlsChoice::kAuto && !admission::is_loopback(*caller->peer.data())) {
      const std::string peer = shown(caller->peer);
      log_event("unencrypted", {{"peer", peer}},
                text("traffic with {} is not encrypted: that client {}; --tls always refuses such clients", peer,
                     caller->said.is_extended() ? "has TLS turned off" : "is too old for TLS"));
    }
    // The verdict leaves before the worker can write to the socket.
    send(*caller, std::as_bytes(std::span(answer)));
    const Fd socket(caller->socket.release());
    ::fcntl(socket.get(), F_SETFL, 0);
    // If this fails the connection closes, which is how the client learns of it.
    send_socket(decision.session->handover, socket, caller->terms);
    drop(caller);
  }

  // Closing with unread input would reset the connection, and a client could lose what tells it the cause.
  void refuse(const CallerPtr& caller, std::string_view why) {
    note_refusal(*caller, why);
    ::shutdown(caller->socket.native_handle(), SHUT_WR);
    receive(caller, discarded_, &Door::drop);
  }

  void note_refusal(Caller& caller, std::string_view why) const {
    if (std::exchange(caller.refused, true) || config().is_private) return;
    const std::string peer = shown(caller.peer);
    const std::string tenant = caller.tenant ? caller.tenant->name() : "";
    log_event("refused", {{"peer", peer}, {"tenant", tenant}}, text("refused {}: {}", peer, why));
  }

  void send_and_drop(const CallerPtr& caller, std::string bytes) {
    caller->bytes = std::move(bytes);
    asio::async_write(caller->socket, asio::buffer(caller->bytes),
                      [this, caller](error_code /*error*/, size_t /*size*/) { drop(caller); });
  }

  void drop(const CallerPtr& caller) {
    error_code ignored;
    caller->socket.close(ignored);  // NOLINT(bugprone-unused-return-value): it returns `ignored`.
    caller->deadline.cancel();
    callers_.remove(caller);
    waiting_.remove(caller);
    desk_.waiting = waiting_.size();
  }

  // A message this small fits a new socket's buffer. If it is lost, the next read says so.
  static void send(Caller& caller, Bytes message) {
    ::send(caller.socket.native_handle(), message.data(), message.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  // Reads no further than `into`: what follows the handshake is the worker's. A caller that just leaves, as a health
  // check does, is not logged.
  void receive(const CallerPtr& caller, MutableBytes into, Step next) {
    asio::async_read(caller->socket, asio::buffer(into.data(), into.size()),
                     [this, caller, next](error_code error, size_t /*size*/) {
                       if (error || !caller->socket.is_open()) return drop(caller);
                       (this->*next)(caller);
                     });
  }

  const Arguments& arguments_;
  asio::io_context context_{1};
  asio::signal_set signals_{context_, SIGCHLD, SIGTERM, SIGINT};
  Desk desk_;
  Entrance clients_{tcp::acceptor(context_), asio::steady_timer(context_), &Door::greet};
  Entrance scrapers_{tcp::acceptor(context_), asio::steady_timer(context_), &Door::read_scrape};
  asio::steady_timer drain_limit_{context_};
  std::map<TenantPtr, asio::steady_timer> notices_;
  std::list<CallerPtr> callers_;  // Those on the handshake's clock, oldest first.
  std::list<CallerPtr> waiting_;  // Those that have proved a key and have no answer yet, likewise.
  std::array<std::byte, 4096> discarded_{};
  bool starved_ = false;  // Keeps a shortage to one line of the log.
};

}  // namespace

void serve(const Arguments& arguments) {
  // Whoever reads the log may go away.
  std::signal(SIGPIPE, SIG_IGN);
  Door(arguments).serve();
}

}  // namespace fargpu::daemon
