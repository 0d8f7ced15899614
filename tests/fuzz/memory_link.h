#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "transport/link.h"

namespace fargpu::fuzz {

// A link that goes nowhere. Its regions are on the heap, where the sanitizer guards them, and a write only reads its
// source. Its control channel gives what is put into it.
class MemoryLink : public transport::Link {
 public:
  MemoryLink() = default;
  ~MemoryLink() override { MemoryLink::close(); }

  const transport::Traits& traits() const override { return traits_; }
  transport::Channel& channel(transport::ChannelId /*id*/) override { return control_; }
  void start(transport::Listener& listener) override;
  std::unique_ptr<transport::Region> allocate(size_t size) override;
  std::unique_ptr<transport::Region> expose(MutableBytes memory, transport::Use use) override;
  MutableBytes view(const transport::RegionKey& key) override;
  void write(const transport::Write& write) override;
  void close() override;
  void abandon() noexcept override {}

 protected:
  void put_on_control(Bytes frames);
  // Returns once the control channel's reader has come back for more.
  void await_control();
  virtual void on_control_sent(Bytes /*frames*/) {}
  transport::Listener& listener() const { return *listener_; }

 private:
  struct Control : transport::Channel {
    explicit Control(MemoryLink& owner) : link(owner) {}
    void send(Bytes data) override { link.on_control_sent(data); }
    size_t receive(MutableBytes into, std::chrono::microseconds spin) override;

    MemoryLink& link;
  };

  void run_writes();

  const transport::Traits traits_{.name = "memory", .shares_memory = true};
  Control control_{*this};
  transport::Listener* listener_ = nullptr;
  std::unique_ptr<transport::Region> viewed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string unread_;
  bool reader_waits_ = false;
  bool closed_ = false;
  std::deque<transport::Write> writes_;
  std::thread writer_;
};

}  // namespace fargpu::fuzz
