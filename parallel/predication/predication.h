// Predication: micro-batches for work that keeps samples apart in a way that no layout describes.
//
// A loop whose iterations differ, or five heads that each read a slice of the batch, cannot be the
// same program on a smaller batch. So every micro-batch runs that part at its full size, as every
// lane of a GPU runs both sides of a branch. Only the rows that came from its own samples are true.
// The pass follows which micro-batch owns each row, and masks the other rows where they would
// enter a sum. With 2 micro-batches of 2 samples, sum(exp(h[1:])) becomes:
//
//                    micro-batch 0    micro-batch 1    owners
//     h              h0 h1 0  0       0  0  h2 h3      0 0 1 1
//     h[1:]          h1 0  0          0  h2 h3         0 1 1
//     exp            e1 1  1          1  e2 e3         0 1 1
//     masked sum     e1               e2 + e3          a partial sum over micro-batches
//
// It runs after autodiff and applies each op as it was written, so it serves any op, and random
// numbers keep their bits. The rest of the graph is divided as usual.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/passes/rewriter.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

struct Predicated {
  Rewritten graph;
  Assignment by_micro_batch;  // Of the new graph.
  std::string note;           // For the printed plan: where the work at full size begins.
};

// `by_micro_batch` has the shardings of `ir` by the micro-batch axis alone, and `roots` are the
// values that a step returns. It gives nothing if predication helps no node.
std::optional<Predicated> predicate_micro_batches(const Ir& ir, const Assignment& by_micro_batch,
                                                  int micro_batches, const std::vector<int>& roots,
                                                  bool training);

}  // namespace shardwright::internal
