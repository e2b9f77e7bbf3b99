// Collectives on arrays, outside a graph.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/array.h"

namespace shardwright::comm {

enum class ReduceOp : uint8_t { kSum, kMax, kMin };

// One rank's handle on a process group, used from one thread at a time. Every rank calls each
// collective, in one order and with arrays of one type and shape. Where they disagree, each gets a
// ValueError.
class Communicator {
 public:
  // Connects the processes that mpirun or srun started. A process may call it only once.
  static Communicator mpi();
  // Connects processes by NCCL, through one GPU each. Rank 0 calls `nccl_id`, and the program gives
  // the result to the others.
  static std::string nccl_id();
  static Communicator nccl(const std::string& id, int rank, int size, int gpu);
  // Returns a communicator for each of `ranks` threads of this process.
  static std::vector<Communicator> local(int ranks);

  int rank() const;
  int size() const;

  Array all_reduce(const Array& x, ReduceOp op = ReduceOp::kSum) const;
  // Returns the reduction on `root`, and `x` on the other ranks.
  Array reduce(const Array& x, int root = 0, ReduceOp op = ReduceOp::kSum) const;
  Array broadcast(const Array& x, int root = 0) const;
  // Stacks every rank's `x` along a new first dimension.
  Array all_gather(const Array& x) const;
  // The first dimension of `x` is `size()` equal blocks, and block i is for rank i.
  Array reduce_scatter(const Array& x, ReduceOp op = ReduceOp::kSum) const;
  Array all_to_all(const Array& x) const;
  // Both are blocking: a send waits for its receive, and a receive for its send.
  void send(const Array& x, int to) const;
  Array receive(int from) const;

 private:
  class State;
  explicit Communicator(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace shardwright::comm
