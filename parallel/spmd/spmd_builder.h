// Appends to an SPMD graph, and brings its values into the layouts that their readers want.
#pragma once

#include <map>
#include <vector>

#include "parallel/layout/reshard.h"
#include "parallel/spmd/partition.h"
#include "parallel/spmd/replicas.h"

namespace shardwright::internal {

class SpmdBuilder {
 public:
  SpmdBuilder(const Partitioning& how, size_t expected_nodes)
      : how_(how), looped_(how.micro_batches > 1), replicas_(spmd_, how.stage_ranks) {
    spmd_.nodes.reserve(expected_nodes);
    spmd_.values.reserve(expected_nodes);
  }

  const SpmdValue& operator[](int value) const { return spmd_.values[value]; }

  bool looped() const { return looped_; }

  // Adds a node on its origin's stage, as early as its inputs allow, and returns its outputs. It is
  // in the loop over micro-batches if its layouts have the micro-batch axis, or if `in_loop` says
  // so. An input that is ready only after the loop is then a NeedsWholeBatch.
  std::vector<int> add(Node node, NodeSharding sharding, const std::vector<DType>& dtypes,
                       const std::vector<TensorLayout>& layouts, bool free = false,
                       bool in_loop = false);

  // Adds a sharded reduction that has a combining function of its own. Its partial results are
  // gathered, and then combined where they arrive.
  std::vector<int> add_custom(Node node, NodeSharding sharding, const std::vector<DType>& dtypes,
                              const TensorLayout& layout);

  // An input in one layout, which each rank reads for itself.
  int feed(const std::string& name, DType dtype, const TensorLayout& layout, int stage);
  void add_port(PortKind kind, std::string name, int value);

  // `value` in `layout` on the stage of `reader`. `layout` is partial only over axes that `value`
  // is partial over, and then has the same shardings. Each conversion is made once.
  int convert(int value, const TensorLayout& layout, const Origin& reader);

  // As `convert`, but the copy is made in the reader's own pass, and is for that pass alone.
  int borrow(int value, const TensorLayout& layout, const Origin& reader, Pace pace);
  // Reduce-scatters a gradient over `axes` into the shards of `layout`, as far as it is a sum over
  // them. Any other sum is left for `convert`. With `at_once` it does so in each micro-batch, and
  // not after the last.
  int scatter(int value, const TensorLayout& layout, const AxisList& axes, bool at_once,
              const Origin& reader);
  // Computes `value` once, before the loop. Its node must read only a parameter.
  void move_to_prologue(int value);

  // `value`, or a copy of it if it lasts from step to step, and so may be updated.
  int preserve(int value, Origin origin);

  // `value`, which is replicated along `axes`, as a partial sum over them.
  int add_once(int value, const AxisList& axes, const Origin& reader);

  // `value` with the same bits on all its replicas. Where they might differ, it is the first one's,
  // broadcast in the epilogue. Each broadcast is made once.
  int reconcile(int value, Origin reader);
  // What `reconcile` has made of `value`, if anything, and otherwise `value`.
  int reconciled(int value) const;

  SpmdGraph finish() { return std::move(spmd_); }

 private:
  ScheduleSlot schedule_slot_of(const Node& node, bool in_loop) const;
  int append(SpmdNode node, SpmdValue output);
  int accumulate(int value);
  int cast(int value, DType dtype);
  ScheduleSlot arrival(ScheduleSlot sent, int from, int to) const;
  int send(int value, const TensorLayout& layout, const Origin& reader);
  int move(int value, const Move& move, int stage, const Origin& reader);
  int add_transfer(int value, const Move& move, int stage, const Origin& reader,
                   ScheduleSlot schedule_slot, ScheduleSlot ready);
  int reshard_in_stage(int value, const TensorLayout& layout, const Origin& reader);
  [[noreturn]] void refuse_loop(const Node& node, int late_value) const;

  Partitioning how_;
  bool looped_;
  SpmdGraph spmd_;
  ReplicaAnalysis replicas_;
  std::map<int, int> broadcast_;               // By the value whose replicas might differ.
  std::map<int, std::vector<int>> converted_;  // For each value, those made from it by one step.
  std::map<std::pair<int, ScheduleSlot>, std::vector<int>> borrowed_;
};

}  // namespace shardwright::internal
