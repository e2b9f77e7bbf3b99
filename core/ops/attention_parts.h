// What the files that define attention share. core/ops/attention_spec.h describes the op.
#pragma once

#include "core/expr/body.h"
#include "core/op/op.h"
#include "core/op/rule.h"
#include "core/ops/attention_spec.h"

namespace shardwright::internal {

// Each throws unless the op takes these: q, k and v as the first inputs, and the spec's numbers.
void check_attention_heads(const Types& inputs);
void check_attention_settings(const AttentionSpec& spec);
// For the spellings that have no offsets: throws if causal queries and keys differ in number.
void require_aligned_keys(const Types& inputs, const Attrs& attrs);
// Each throws a ValueError that names the input, unless it has the shape `wanted`, whose dimensions
// `dims` names, or has the dimensions of the scores and broadcasts to them.
void require_attention_shape(std::string_view name, const Shape& shape, std::string_view dims,
                             const Shape& wanted);
void require_fits_scores(std::string_view name, const Shape& shape, const Shape& scores);

// The op's sharding rule. The optional inputs begin at `required` in `inputs`.
Rule attention_rule(const Types& inputs, const AttentionSpec& spec, int required);
// The indices of an input that broadcasts to the dimensions `whole`. A dimension of another size
// gets an index of its own, which cannot be sharded.
Rule::Dims broadcast_dims(const Rule::Dims& whole, const Shape& shape, Rule& rule);
// The same for an optional input, given the indices of the scores: batch, heads, seq and keys.
Rule::Dims dims_of_attention_input(AttentionInput input, const Shape& shape,
                                   const Rule::Dims& scores, Rule& rule);

// Whether dropout drops the weight at this place in the whole tensor. `seed` is the number of the
// body's input that holds the key and the step.
Expr is_weight_dropped(Body& body, int seed, Expr element, double p);

// The pure expansions of the op and of its gradient, which hold all the scores at once.
Tensors pure_attention(const Tensors& x, const Attrs& attrs);
Tensors pure_attention_grad(const Tensors& x, const Attrs& attrs);

}  // namespace shardwright::internal
