// Finds an attention's queries, keys and values behind the views and the scales around them.
#pragma once

#include "core/ops/attention_spec.h"
#include "core/passes/attention/tracer.h"

namespace shardwright::internal::masks {

// If the tensor behind a view has `loop` as two dimensions, as [batch * heads] and repeated key
// heads do: the extent of the inner one. Otherwise 1.
int64_t inner_extent_behind(const Strided& view, Loop loop, const Extents& extents,
                            WorkGraph& graph);

struct Operands {
  AttentionTensors tensors;
  double scale = 1;  // What was taken out of q and k, and so must go into the scores.
};

// The views are over `extents`, whose feature loop is that of q and k. That of v has `value_size`.
// Key heads that are only repeated become grouped-query attention.
Operands operands_of(const std::array<Strided, 3>& views, Extents extents, int64_t value_size,
                     WorkGraph& graph);

}  // namespace shardwright::internal::masks
