#pragma once

#include <utility>

#include "transport/lifeline.h"
#include "transport/region_table.h"

namespace fargpu::transport {

// What all transports do alike. A subclass ends its constructor with open(), and starts its destructor with close().
class BasicLink : public Link {
 public:
  const Traits& traits() const final { return traits_; }
  void start(Listener& listener) final { lifeline_.start(listener); }
  MutableBytes view(const RegionKey& /*key*/) override { return {}; }
  void write(const Write& write) final;
  void close() override { lifeline_.close(); }

 protected:
  BasicLink(Traits traits, Connection lifeline) : traits_(std::move(traits)), lifeline_(std::move(lifeline)) {}

  // Runs `launch`, which starts the link's threads, and then watches the peer.
  void open(const std::function<void()>& launch, const Lifeline::Hooks& hooks);
  // Gets only writes that fit their keys. What it throws fails the link.
  virtual void post(const Write& write) = 0;

  Lifeline& lifeline() { return lifeline_; }
  RegionTable& regions() { return regions_; }

 private:
  Traits traits_;
  Lifeline lifeline_;
  RegionTable regions_;
};

}  // namespace fargpu::transport
