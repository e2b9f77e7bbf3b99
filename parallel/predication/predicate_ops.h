// The ops with which parallel/predication/predication.h tells a micro-batch's own rows from the
// others.
#pragma once

#include <vector>

#include "core/op/op.h"

namespace shardwright::internal {

// `numbers` as an int64 vector in the graph of `beside`. Its code grows with the number of
// arithmetic progressions in it, and not with its length.
Tensor constant_vector(const Tensor& beside, const std::vector<int>& numbers);

// Whether each of `owners` is the running micro-batch, where a negative owner counts as 0. It is a
// sum over an index with one place for each micro-batch, which the caller must shard by the
// micro-batch axis.
Tensor is_running(const Tensor& owners, int micro_batches);

// `x` where `mask` is true, and zeros elsewhere. With `identity`, identity matrices elsewhere.
Tensor masked(const Tensor& x, const Tensor& mask, bool identity = false);

// `node`, with one more input: a mask whose dimensions are the given indices of its body. Its
// reductions over those indices leave out the places where the mask is false.
Node with_masked_reductions(Node node, const std::vector<int>& indices);

}  // namespace shardwright::internal
