// Keeps a graph batch-parallel across the ops that work along its batch dimension, wherever they
// keep the samples apart: cat, chunk and slices, repeats, and indexing by arange(batch).
//
// It has two steps. The first swaps each such node for one whose sharding rule shows the samples,
// so that the search sees one node for each of the user's. The second decomposes those nodes into
// ordinary ops, in which the samples are a factor that is never sliced or indexed. Both keep every
// element and every other node as it was, and so random numbers keep their bits.
#pragma once

#include <string>
#include <vector>

#include "core/passes/batch/batch_tracing.h"
#include "core/passes/rewriter.h"

namespace shardwright::internal {

// The first step. A node that has a strategy stays as it is, since that was written for its rule.
void mark_sample_wise(Ir& ir, const BatchTrace& trace);

// Where an Input node has its samples, if it has a batch. A sample is one row, unless the first
// step has found that rows are independent only in groups.
BatchAxis samples_of_input(const Ir& ir, const Node& input);

// A look-up by arange(batch) * rows + offsets, where the offsets are an input.
struct AssumedOffsets {
  Origin lookup;
  std::string input;
  Range allowed;  // The offsets that stay within a sample.
};

struct SampleWiseDecomposed {
  Rewritten graph;
  std::vector<AssumedOffsets> assumed;
};

bool has_sample_wise(const Ir& ir);

// The second step. If `assume_offsets`, those look-ups are batched too, and the caller must refuse
// feeds whose offsets are not allowed. Otherwise they read the whole batch, as they were written.
SampleWiseDecomposed decompose_sample_wise(const Ir& ir, bool assume_offsets);

}  // namespace shardwright::internal
