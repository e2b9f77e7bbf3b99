// How many rows of a large head, such as a language model's, are taken at a time. The planner and
// the search's estimates both decide by this.
#pragma once

#include "core/device/target.h"

namespace shardwright::internal {

// The matmul that gives the logits.
struct HeadMatmul {
  int64_t vocabulary = 0;  // The columns of the whole result.
  int64_t depth = 0;       // The columns of the whole input.
  // Those of the result that one rank has for one micro-batch.
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kFloat32;  // Of its result.
};

// Whether a result has enough columns, also beside its input, to be a vocabulary's logits.
bool is_large_vocabulary(int64_t vocabulary, int64_t depth, const HeadChunkLimits& limits);

// The rows of a chunk, or all the rows if chunks would be too small for the device.
int64_t head_chunk_rows(const HeadMatmul& head, const HeadChunkLimits& limits);

// Whether the chunks are large enough for those with no target to be worth skipping.
bool skipping_pays(const HeadMatmul& head, const HeadChunkLimits& limits);

}  // namespace shardwright::internal
