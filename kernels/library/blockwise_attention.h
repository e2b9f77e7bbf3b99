// Attention where the device's fused kernel does not apply: a loop over blocks of queries, each of
// which takes matmuls and one generated kernel. It is the query chunking of Rabe and Staats'
// memory-efficient attention. A block holds whole rows of scores, so its softmax is the plain one,
// and the backward pass computes the block's weights again:
//
//   forward    scores = q k'    weights = softmax(scores)    y = weights v
//   backward   scores = q k'    dw = dy v'    (weights, ds) from both
//              dq = ds k        dk += ds' q   dv += weights' dy
//
// A block meets only the keys in its queries' band. With causal attention over 512 tokens, the four
// blocks of 128 queries meet 128, 256, 384 and 512 keys. Every block uses the same workspace, so
// memory is linear in the sequence. kernels/call_loop.h says how such a loop runs.
#pragma once

#include <vector>

#include "core/ops/attention_spec.h"
#include "kernels/call_cost.h"
#include "kernels/call_loop.h"

namespace shardwright::internal {

namespace fuse {
class Emitter;
}  // namespace fuse

// (q[b, kv, s, g, d], k[b, kv, t, d], v[b, kv, t, e]) -> (y[b, kv, s, g, e], lse[b, kv * g, s]),
// where g query heads share a key head. All are dense. The attributes and the optional inputs are
// those of kAttentionCall.
inline constexpr CallKind kBlockwiseAttentionCall("blockwise_attention");
// (q, k, v, dy) -> (dq, dk, dv), and the bias's gradient if the spec asks for it. All but dq are
// sums over blocks, and so have lse's type.
inline constexpr CallKind kBlockwiseAttentionGradCall("blockwise_attention_grad");

inline int required_blockwise_inputs(const Call& call) {
  return call.kind == kBlockwiseAttentionCall ? 3 : 4;
}

struct BlockwiseSizes {
  // From the inputs of attention's op or call, or else of a blockwise call.
  static BlockwiseSizes of_heads(const Shape& q, const Shape& v);
  static BlockwiseSizes of_call(const Call& call);

  int64_t batch = 0;
  int64_t key_heads = 0;
  int64_t group = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t size = 0;
  int64_t value_size = 0;
};

// How the scores are divided. Each range of queries is one block for every few samples and key
// heads.
struct AttentionBlocks {
  struct Rows {
    Range queries;
    Range keys;
  };

  AttentionBlocks(const AttentionSpec& spec, const BlockwiseSizes& sizes);

  // The elements from one row of a block's scores to the next, which keep every row aligned.
  static int64_t pitch(int64_t keys) { return (keys + 7) / 8 * 8; }

  std::vector<Rows> rows;
  // In one block. They divide the batch and the key heads, and several samples have all their
  // heads.
  int64_t samples = 1;
  int64_t key_heads = 1;
  int64_t most_scores = 0;  // In one block.
};

// What one pass costs, for the plan's simulation and for the search.
struct BlockwiseWork {
  std::vector<MatmulShape> matmuls;
  double bytes = 0;       // The traffic of the scores, beyond what the matmuls count.
  double operations = 0;  // Of the generated kernels.
  int64_t launches = 0;
  int64_t workspace_bytes = 0;
  int64_t temporary_bytes = 0;  // The workspace, and the reordered copies of the operands.
};

// `dtype` is the type of the matmuls' inputs.
BlockwiseWork blockwise_work(const AttentionSpec& spec, const BlockwiseSizes& sizes, DType dtype,
                             bool is_gradient);

// Emits a kAttentionCall or a kAttentionGradCall as a blockwise call, between the copies that
// reorder its heads. Returns where each result lies.
std::vector<View> emit_blockwise_attention(Call call, fuse::Emitter& emitter);

// Adds the launches of a blockwise call.
void loop_over_attention_blocks(CallLoop& loop);

}  // namespace shardwright::internal
