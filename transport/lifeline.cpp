#include "transport/lifeline.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "common/thread.h"
#include "transport/socket.h"

namespace fargpu::transport {
namespace {

constexpr size_t kLongestLastWord = 512;
constexpr std::chrono::seconds kProbeInterval{5};

}  // namespace

void Lifeline::watch(Hooks hooks) {
  hooks_ = std::move(hooks);
  watcher_ = start_thread("fargpu-lifeline", [this] {
    guard([this] { await_end(); });
    wind_up();
  });
}

void Lifeline::start(Listener& listener) {
  const std::lock_guard lock(mutex_);
  numbered_ = dynamic_cast<NumberedListener*>(&listener);
  listener_ = &listener;
  changed_.notify_all();
}

Listener& Lifeline::listener() {
  if (listener_ == nullptr) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return listener_ != nullptr || ended_; });
    check();
  }
  return *listener_;
}

void Lifeline::report_sent(const Write& write) {
  Listener& plain = listener();
  numbered_ != nullptr ? numbered_->on_number_sent(number_of(write)) : plain.on_sent(write.tag);
}

void Lifeline::report_landed(uint32_t number, uint64_t tag, size_t size) {
  Listener& plain = listener();
  numbered_ != nullptr ? numbered_->on_number_landed(number, tag, size) : plain.on_landed(tag, size);
}

void Lifeline::fail(const std::string& reason, bool outage) {
  if (ended()) return;
  // What went wrong here is often only the echo of what the peer has already named.
  std::string theirs;
  try {
    theirs = hear_last_word();
  } catch (const SocketError&) {  // NOLINT(bugprone-empty-catch): it has named nothing.
  }
  const std::lock_guard lock(mutex_);
  if (!theirs.empty()) return end(text("the other end gave up: {}", printable(theirs)), {});
  if (!ended_) at_fault_ = !outage;
  end(reason, reason.substr(0, kLongestLastWord));
}

void Lifeline::fail(const std::exception& error) {
  const auto* socket = dynamic_cast<const SocketError*>(&error);
  fail(error.what(), socket != nullptr ? socket->number() != EFAULT : dynamic_cast<const Outage*>(&error) != nullptr);
}

void Lifeline::guard(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    fail(error);
  }
}

std::thread Lifeline::spawn(const char* name, std::function<void()> body) {
  return start_thread(name, [this, body = std::move(body)] { guard(body); });
}

void Lifeline::raise() const { throw LinkError(reason_); }

void Lifeline::raise(const std::string& reason) {
  fail(reason);
  raise();
}

void Lifeline::close() {
  const std::lock_guard closing(closing_);
  {
    const std::lock_guard lock(mutex_);
    end("the link was closed", {});
    closed_ = true;
    changed_.notify_all();
  }
  if (watcher_.joinable()) watcher_.join();
}

void Lifeline::end(const std::string& reason, const std::string& last_word) {
  if (ended_) return;
  reason_ = reason;
  ended_ = true;
  if (!last_word.empty()) connection_.say_last(last_word);
  ::shutdown(connection_.socket(), SHUT_RDWR);
  changed_.notify_all();
}

std::string Lifeline::hear_last_word() {
  const std::lock_guard lock(hearing_);
  std::array<char, kLongestLastWord> word{};
  if (heard_.empty()) heard_.assign(word.data(), connection_.receive_some(mutable_bytes_of(word), MSG_DONTWAIT));
  return heard_;
}

void Lifeline::await_end() {
  try {
    while (hear_last_word().empty()) await(connection_.socket(), POLLIN);
    throw SocketError(0);
  } catch (const SocketError& error) {
    if (error.number() == 0 || !hooks_.probe) throw;
  }
  for (;;) {
    hooks_.probe();
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, kProbeInterval, [this] { return ended(); })) return;
  }
}

void Lifeline::wind_up() {
  hooks_.halt();
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return listener_ != nullptr || closed_; });
  }
  if (closed_) return;
  numbered_ != nullptr && !at_fault_ ? numbered_->on_broken(reason_) : listener_.load()->on_failed(reason_);
}

}  // namespace fargpu::transport
