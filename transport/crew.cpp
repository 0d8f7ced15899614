#include "transport/crew.h"

namespace fargpu::transport {

void Crew::start(const char* name, size_t threads) {
  for (size_t index = 0; index < threads; ++index) {
    threads_.push_back(lifeline_.spawn(name, [this, index] {
      while (const Job job = next()) job(index);
    }));
  }
}

void Crew::post(Job job, bool urgent) {
  {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    jobs_.insert(urgent ? jobs_.begin() : jobs_.end(), std::move(job));
  }
  posted_.notify_one();
}

void Crew::stop() {
  std::deque<Job> dropped;
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    dropped.swap(jobs_);
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

Crew::Job Crew::next() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
  if (stopped_ || lifeline_.ended()) return nullptr;
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace fargpu::transport
