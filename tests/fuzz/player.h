#pragma once

#include <sys/types.h>

#include <atomic>
#include <map>

#include "tests/fuzz/memory_link.h"
#include "tests/fuzz/script.h"

namespace fargpu::fuzz {

// A worker's link to a client that follows a script. It gives each line once the worker has served the one before,
// and answers notices as a client would.
class Player : public MemoryLink, private transport::Channel {
 public:
  explicit Player(Bytes input);

  transport::Channel& channel(transport::ChannelId id) override;
  // Returns when the script is over, or the worker waits for what will never come.
  void await_end();

 private:
  void send(Bytes data) override;
  size_t receive(MutableBytes into, std::chrono::microseconds spin) override;
  void on_control_sent(Bytes frames) override;

  void play(Line line);
  void answer(Bytes notices);
  void relocate(std::string& payload) const;

  // These belong to the thread that reads the calls.
  Script script_;
  size_t next_ = 0;
  std::string ending_;
  std::string unsent_;
  bool to_control_ = false;
  std::map<uint64_t, uint64_t> relocations_;

  std::mutex outputs_mutex_;
  Outputs outputs_{};
  std::atomic<pid_t> reader_{0};
  std::atomic<size_t> reads_{0};
  std::atomic<bool> over_{false};
};

}  // namespace fargpu::fuzz
