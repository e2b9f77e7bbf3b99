// Fused (flash) attention and its gradient, as library calls.
#pragma once

#include <cstdint>

#include "core/device/call.h"

namespace shardwright::internal {

// (q[b, s, h, d], k[b, t, kv, d], v[b, t, kv, d]) -> (o[b, s, h, d], lse[b, h, s]), with the
// attributes "scale" (double) and "causal" (bool, s == t). Head i uses key head i / (h / kv). Last
// strides are 1. The log-sum-exp, lse, is dense, and float32 unless the rest is float64.
//
// A causal call may have one more input, a dense mask. Where the target masks by a bias, it is
// [b, s, 1, t] of q's type and is added to the scores. Otherwise it is each query's first key,
// int64 [b, s].
inline constexpr CallKind kAttentionCall("attention");
// (q, k, v, o, lse, do) -> (dq, dk, dv), with the same attributes and optional mask.
inline constexpr CallKind kAttentionGradCall("attention_grad");

// Whether a call of either kind has the mask.
inline bool hides_keys(const Call& call) {
  return call.inputs.size() == (call.kind == kAttentionCall ? 4 : 7);
}

// The workspace that a plan reserves for cuDNN. The device prefers the engines that fit in it.
int64_t cudnn_attention_workspace_bytes(const Call& call);

}  // namespace shardwright::internal
