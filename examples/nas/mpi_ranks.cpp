// MPI's default handler ends the job at any error, so no call's result is looked at.
#include <mpi.h>

#include <deque>

#include "examples/nas/ranks.h"

namespace {

class MpiRanks final : public Ranks {
 public:
  MpiRanks() {
    // CUDA has threads of its own, which never call MPI.
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm node = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
    int leader = rank;
    MPI_Bcast(&leader, 1, MPI_INT, 0, node);
    MPI_Comm_free(&node);
    leaders.resize(size);
    MPI_Allgather(&leader, 1, MPI_INT, leaders.data(), 1, MPI_INT, MPI_COMM_WORLD);
  }

  void keep(bool working) override { MPI_Comm_split(MPI_COMM_WORLD, working ? 0 : MPI_UNDEFINED, rank, &working_); }
  void barrier() override { MPI_Barrier(working_); }
  void sum(double* values, int count) override {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, working_);
  }

  void send(int to, const void* data, size_t bytes) override {
    MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, to, 0, MPI_COMM_WORLD, &sends_.emplace_back());
  }
  void receive(int from, void* data, size_t bytes) override {
    MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, from, 0, MPI_COMM_WORLD, &receives_.emplace_back());
  }
  void finish_receive() override {
    MPI_Wait(&receives_.front(), MPI_STATUS_IGNORE);
    receives_.pop_front();
  }
  void finish_sends() override {
    MPI_Waitall(static_cast<int>(sends_.size()), sends_.data(), MPI_STATUSES_IGNORE);
    sends_.clear();
  }

  void leave() override { MPI_Finalize(); }

 private:
  MPI_Comm working_ = MPI_COMM_WORLD;
  std::vector<MPI_Request> sends_;
  std::deque<MPI_Request> receives_;
};

}  // namespace

Ranks* join_mpi_ranks() { return new MpiRanks; }
