// Finds a large head in an SPMD graph, and every value that is about as large as its logits.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "parallel/chunking/policy.h"
#include "parallel/chunking/row_wise.h"

namespace shardwright::internal {

// Who reads each value of an SPMD graph.
struct SpmdReaders {
  explicit SpmdReaders(const SpmdGraph& spmd);

  std::vector<std::vector<int>> nodes;  // In order, and once for each read.
  std::vector<bool> is_port;
};

// The node's sizes, if it multiplies rows by one matrix, and is of the forward pass or a recomputed
// copy. Its rows and columns are those of the largest shard.
std::optional<HeadMatmul> as_head_matmul(const SpmdGraph& spmd, int n,
                                         const HeadChunkLimits& limits);

// Whether a matmul's result ends in reductions, as logits do. A hidden layer's goes on, at about
// its own size, into another library call of the forward pass.
bool ends_in_reductions(const SpmdGraph& spmd, const SpmdReaders& readers, int matmul);

// The *wide* values are the logits, and all that are joined to them by row-wise nodes and have over
// half as many elements in a row: their gradient, probabilities, or a teacher's logits.
struct Logits {
  std::map<int, RowDims> wide;
  std::map<int, RowUse> nodes;  // Those that read or write a wide value.
  // The nodes that read a wide value and give a small one, such as a row's sum or a weight's
  // gradient.
  std::set<int> sinks;
  // Why the wide values must exist whole, as a clause. It is empty if they need not.
  std::string obstacle;
  int blocker = -1;  // The node that is the cause, if one is.
};

Logits find_logits(const SpmdGraph& spmd, const SpmdReaders& readers, int head);

}  // namespace shardwright::internal
