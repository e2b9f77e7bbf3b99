// Fused (flash) attention and its gradient, as library calls. core/ops/attention_spec.h says what
// they compute, and `AttentionSpec::from(call.attrs)` reads their attributes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/device/call.h"
#include "core/device/target.h"
#include "core/graph/ir.h"
#include "core/ops/attention_spec.h"

namespace shardwright::internal {

namespace fuse {
class Emitter;
}  // namespace fuse

// (q[b, s, h, d], k[b, t, kv, d], v[b, t, kv, e]) -> (y[b, s, h, e], lse[b, h, s]). These heads
// have one type, and their last strides are 1. The log-sum-exp, lse, is dense, and float32 unless
// the heads are float64. It is -infinity for a query that sees nothing and has no sink.
//
// Where the target takes every form, the spec's optional inputs follow. All of them are dense:
//
//   starts, query documents   int64 [b, s]. A start may be negative, or past the last key.
//   key documents             int64 [b, t]
//   key mask                  bool [b, t]
//   mask                      bool [b or 1, h or 1, s or 1, t]
//   bias                      [b or 1, h or 1, s or 1, t], of lse's type. It may hold -infinity.
//   sinks                     [h], of lse's type
//   dropout's rows and seed   int64 [b, h, s] and int64 [2]
//
// For cuDNN's operands, see kernels/library/cudnn_attention.h.
inline constexpr CallKind kAttentionCall("attention");
// (q, k, v, y, lse, dy) -> (dq, dk, dv), with the same attributes and optional inputs. With
// `bias_gradient` there is a fourth output, dense and of the bias's shape and type, which is summed
// over the dimensions along which the bias is broadcast. The sinks' gradient is no part of the
// call.
inline constexpr CallKind kAttentionGradCall("attention_grad");

// How many of the inputs of a call of either kind are required.
inline int required_attention_inputs(const Call& call) {
  return call.kind == kAttentionCall ? kAttentionOperands : kAttentionGradOperands;
}

// The place of an optional input in `call.inputs`, or -1 if the call does not have it.
inline int attention_slot(const Call& call, AttentionInput input) {
  return AttentionSpec::from(call.attrs).slot(input, required_attention_inputs(call));
}

// Gives the optional inputs of a call of either kind the types and shapes above.
void fit_optional_attention_inputs(Call& call, fuse::Emitter& emitter);

// Emits a call of either kind, with the copies that give its required inputs and its outputs the
// types and strides that the target's kernel takes. The other inputs are passed on as they are.
// Returns where each result lies.
std::vector<View> emit_attention(Call call, fuse::Emitter& emitter);

// For the plan's check. The first says whether the attributes are a sound spec, and the call has as
// many inputs as that says. Given that, the second says whether the optional inputs are as above,
// for `scores` of the shape [b, h, s, t].
bool has_attention_attributes(const Call& call, int required);
bool has_optional_attention_inputs(const Call& call, int required, const Shape& scores);

// Of the forward pass's two matmuls, within the band. Masks are data, so they do not count.
int64_t attention_flops(const AttentionSpec& spec, const Shape& q, const Shape& v);

// Why a node with the trait kFusedAttention or kFusedAttentionGrad runs a block of queries at a
// time on matmuls and generated kernels, and not as one fused kernel. Empty if it does not.
std::string why_attention_is_blockwise(const Ir& ir, const Node& node, const Target& target);

}  // namespace shardwright::internal
