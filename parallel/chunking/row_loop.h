// A loop over chunks of rows, as one node of an SPMD graph, and the calls that it becomes.
//
// The fuser sees the node as one opaque call on dense operands. The loop's body is fused by itself,
// for one chunk, and its calls are then repeated with each chunk's offsets:
//
//     chunk 0:  logits = x[0:256] @ w;    ...;  dx[0:256] = ...;    dw = ...
//     chunk 1:  logits = x[256:512] @ w;  ...;  dx[256:512] = ...;  dw += ...
//
// Every rank runs the same number of chunks, and a collective in the body always has a whole
// chunk's size. So ranks that have fewer rows than others still agree on their transfers.
#pragma once

#include <vector>

#include "kernels/program.h"
#include "parallel/chunking/row_wise.h"
#include "parallel/spmd/localise.h"

namespace shardwright::internal {

// The node and its call have two attributes. kLoopAttr is the node's number, and this is the number
// of the first of its transfers. Those of each chunk follow those of the chunk before.
inline constexpr const char* kFirstTransferAttr = "first_transfer";

struct RowLoop {
  // One of the node's outputs: either rows, or a reduction over all the rows.
  struct Output {
    int value = 0;  // In the body.
    // For a reduction, the body's node that combines `value` with the result so far.
    int accumulate = -1;
    // If the reduction goes on from a sum over micro-batches, the node's input that holds that sum.
    int carried = -1;
  };

  // Its values have the layouts of all the rows, and its transfers those of one chunk.
  SpmdGraph body;
  std::vector<RowDims> row_dims;              // For each of the body's values.
  std::vector<std::vector<int>> row_indices;  // For each of the body's nodes.
  std::vector<int> inputs;                    // The body's value for each of the node's inputs.
  std::vector<Output> outputs;
  int64_t chunk_rows = 0;
  int64_t chunks = 0;
  // The input, if any, that is true for the rows that need not run; see ignored_rows.h.
  int ignored = -1;
};

// Replaces the call of each loop in one holder's task by the calls of its chunks.
CallList expand_row_loops(CallList list, const SpmdGraph& spmd, Holder holder,
                          ArgumentTable& arguments, const Target& target);

}  // namespace shardwright::internal
