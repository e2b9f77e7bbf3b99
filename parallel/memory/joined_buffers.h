// Puts the buffers of several matrices next to each other, so that one call can take them as one
// operand. Matrices are stacked if they are joined along their rows' dimension. Otherwise they lie
// side by side, and each then has gaps between its rows:
//
//     stacked   q q q q q q k k k v v v        side by side   q q k v
//                                                             q q k v
//                                                             q q k v
#pragma once

#include <optional>
#include <vector>

#include "parallel/memory/relocate.h"

namespace shardwright::internal {

// A joined buffer lives as long as any of its parts, so only those with equal lives are joined.
struct BufferTerm {
  std::optional<PortKind> port;
  int first_task = -1;
  int last_task = -1;
  bool per_micro_batch = false;

  bool is_within_task() const { return !port && first_task == last_task; }
  bool operator==(const BufferTerm&) const = default;
};

// The program's calls keep their old views until `finish`.
class JoinedBuffers {
 public:
  // If the plan `borrows_parameters`, they stay dense, each in its own buffer.
  JoinedBuffers(const Stage& stage, const Target& target, bool borrows_parameters,
                Program& program);

  const BufferTerm& term_of(int buffer) const { return facts_[buffer].term; }
  // The calls that name a buffer.
  const std::vector<int>& calls_of(int buffer) const { return facts_[buffer].calls; }
  // Where the first element of a view will be in its joined buffer, if it has one.
  std::optional<int64_t> place_of(const View& view) const;

  // A new dense buffer within one task, for a matrix that only matmuls and copies will use.
  View add_temporary(const View& like, int task, bool per_micro_batch);

  // These try to make the parts, in order, one view: along a dimension, or as a batch. They give
  // false if a part has another place already, or cannot move.
  bool join_along(const std::vector<View>& parts, size_t dim);
  bool join_as_batch(const std::vector<View>& parts);

  // Keeps or undoes the joins since either was last called.
  void commit() { pending_.clear(); }
  void roll_back();

  void finish() { relocate(relocations_, target_, program_); }

 private:
  struct Facts {
    BufferTerm term;
    std::vector<int> calls;
    int64_t bytes = 0;  // Up to the end of its furthest view.
    bool is_movable = true;
  };

  std::optional<std::vector<View>> moved(std::vector<View> parts) const;
  bool are_free(const std::vector<View>& parts) const;
  bool place(const std::vector<View>& parts, bool side_by_side);
  int add_buffer(int64_t bytes, const BufferTerm& term);

  const Target& target_;
  Program& program_;
  std::vector<Facts> facts_;
  Relocations relocations_;
  std::vector<int> pending_;
};

}  // namespace shardwright::internal
