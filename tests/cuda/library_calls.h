// Calls of the kinds that are not generated, in the forms that the contract allows.
#pragma once

#include <functional>
#include <vector>

#include "core/device/call.h"
#include "tests/cuda/attention_masks.h"
#include "tests/cuda/harness.h"

namespace shardwright::internal {

// `sizes` is [ids, height, width].
Call scatter_add(DType ids, DType rows, const Shape& sizes, bool accumulate, bool has_argument);
std::vector<Call> scatter_adds();
std::vector<Call> copies();

// The bits of a matmul's form.
constexpr int kTransposedA = 1;
constexpr int kTransposedB = 2;
constexpr int kWithBias = 4;
constexpr int kAccumulating = 8;
// `sizes` is [batch, m, n, k]. There are `pad` elements before each operand and after its rows.
Call matmul(DType from, DType to, const Shape& sizes, int form, int64_t pad = 0);
// Every form, and the odd sizes.
std::vector<Call> matmuls(DType from, DType to);

// A kAttention, and its kAttentionGrad, which reads the same buffers.
struct AttentionCalls {
  Call forward;
  Call backward;
  Contents masks;  // The buffers of the optional inputs.
};
struct AttentionForm {
  Shape query;
  int64_t kv_heads = 1;
  bool causal = true;
  bool packed = false;      // With the starts of two documents for each sample.
  int64_t keys = 0;         // If not as many as the queries.
  int64_t value_width = 0;  // If not that of the keys.
  AttentionSpec spec = {};  // For the windows, the offsets and the soft cap.
  AttentionArrays inputs = {};
  std::string masking = {};  // If not the one that a plan for an H100 has.
};
AttentionCalls attention(const AttentionForm& form);

// The calls that give y, x's gradient and w's. `attrs` has the stride, padding and dilation.
std::vector<Call> convolutions(DType dtype, const Shape& x, const Shape& w, const Attrs& attrs);

// Gives the contents after one launch.
using RunCall = std::function<Contents(const Call&, const Contents&)>;

// Expects the results on random operands to be the reference's, within the rounding of their type.
// An exception is a failure of this call alone, so that the cases after it still run.
void expect_right(const RunCall& run, const Call& call);
// The default allows for cuDNN, which rounds the softmax to bfloat16.
void expect_right(const RunCall& run, const AttentionCalls& calls, double tolerance = 3e-2);
template <typename Calls>
void expect_right(Runner runner, const Calls& calls) {
  expect_right(
      [&](const Call& call, const Contents& start) { return run_call(runner, call, start); },
      calls);
}

}  // namespace shardwright::internal
