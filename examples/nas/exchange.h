// A fixed set of transfers between slabs, in two phases so that kernels can run between them. Within a process a
// transfer is one copy. Between ranks it is a download, a message and an upload.
#pragma once

#include <map>
#include <vector>

#include "examples/nas/team.h"

// Its streams, events and buffers last as long as the process.
class Exchange {
 public:
  explicit Exchange(const Team& team) : team_(team) {}

  // Every rank adds the same transfers in the same order. An address matters only in the rank that drives its slab.
  void add(int from, const void* source, int to, void* target, size_t bytes) {
    Transfer transfer{&team_.slabs[from], &team_.slabs[to], source, target, bytes};
    const bool sends = team_.is_mine(*transfer.from);
    const bool receives = team_.is_mine(*transfer.to);
    if (receives) open_port(*transfer.to);
    if (sends) open_port(*transfer.from);
    if (sends != receives) CHECK(cudaMallocHost(&transfer.staging, bytes));
    if (sends && !receives) transfer.downloaded = new_event();
    if (sends || receives) (!receives ? outgoing_ : !sends ? incoming_ : inner_).push_back(transfer);
  }

  // The slabs' work so far has written the sources, and is the last to use the targets.
  void start() {
    each_port([](const Slab& slab, const Port& port) {
      CHECK(cudaEventRecord(port.ready, slab.stream));
      CHECK(cudaStreamWaitEvent(port.stream, port.ready));
    });
    for (const Transfer& out : outgoing_) {
      const cudaStream_t stream = enter(*out.from).stream;
      CHECK(cudaMemcpyAsync(out.staging, out.source, out.bytes, cudaMemcpyDeviceToHost, stream));
      CHECK(cudaEventRecord(out.downloaded, stream));
    }
    for (const Transfer& copy : inner_) {
      const cudaStream_t stream = enter(*copy.to).stream;
      CHECK(cudaStreamWaitEvent(stream, ports_.at(copy.from).ready));
      CHECK(cudaMemcpyAsync(copy.target, copy.source, copy.bytes, cudaMemcpyDefault, stream));
    }
  }

  // The slabs' later work sees the targets, and may change the sources. Only messages make the host wait.
  void finish() {
    Ranks& ranks = team_.ranks;
    for (const Transfer& in : incoming_) {
      CHECK(cudaEventSynchronize(ports_.at(in.to).done));  // The last upload has left the buffer.
      ranks.receive(in.from->rank, in.staging, in.bytes);
    }
    for (const Transfer& out : outgoing_) {
      CHECK(cudaEventSynchronize(out.downloaded));
      ranks.send(out.to->rank, out.staging, out.bytes);
    }
    for (const Transfer& in : incoming_) {
      ranks.finish_receive();
      CHECK(cudaMemcpyAsync(in.target, in.staging, in.bytes, cudaMemcpyHostToDevice, enter(*in.to).stream));
    }
    ranks.finish_sends();
    each_port([](const Slab& slab, const Port& port) {
      CHECK(cudaEventRecord(port.done, port.stream));
      CHECK(cudaStreamWaitEvent(slab.stream, port.done));
    });
    for (const Transfer& copy : inner_) {
      enter(*copy.from);
      CHECK(cudaStreamWaitEvent(copy.from->stream, ports_.at(copy.to).done));
    }
  }

 private:
  struct Transfer {
    const Slab* from;
    const Slab* to;
    const void* source;
    void* target;
    size_t bytes;
    void* staging = nullptr;
    cudaEvent_t downloaded = nullptr;
  };

  // A slab's side of the exchange.
  struct Port {
    cudaStream_t stream;
    cudaEvent_t ready;
    cudaEvent_t done;
  };

  static cudaEvent_t new_event() {
    cudaEvent_t event = nullptr;
    CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
  }

  // Leaves the slab's GPU current.
  void open_port(const Slab& slab) {
    CHECK(cudaSetDevice(slab.device));
    if (ports_.count(&slab) != 0) return;
    Port& port = ports_[&slab] = {nullptr, new_event(), new_event()};
    CHECK(cudaStreamCreateWithFlags(&port.stream, cudaStreamNonBlocking));
  }

  const Port& enter(const Slab& slab) const {
    CHECK(cudaSetDevice(slab.device));
    return ports_.at(&slab);
  }

  template <class Visit>
  void each_port(Visit visit) const {
    for (const auto& entry : ports_) visit(*entry.first, enter(*entry.first));
  }

  const Team& team_;
  std::map<const Slab*, Port> ports_;
  std::vector<Transfer> outgoing_;
  std::vector<Transfer> incoming_;
  std::vector<Transfer> inner_;
};
