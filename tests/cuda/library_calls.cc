#include "tests/cuda/library_calls.h"

#include <cmath>

#include "kernels/attention_workspace.h"

namespace shardwright::internal {
namespace {

using enum DType;

Call scatter_add(DType ids, DType rows, const Shape& sizes, bool accumulate, bool has_argument) {
  return {.kind = CallKind::kScatterAdd,
          .attrs = {{"accumulate", accumulate}},
          .inputs = {dense_view(0, {ids, {sizes[0]}}), dense_view(1, {rows, {sizes[0], sizes[2]}})},
          .outputs = {dense_view(2, {rows == kBFloat16 ? kFloat32 : rows, {sizes[1], sizes[2]}})},
          .arguments = std::vector<int>(has_argument ? 1 : 0)};
}

// With `pad` elements before it and after each row or column.
View matrix(int buffer, DType dtype, const Shape& shape, bool transposed, int64_t pad) {
  const int64_t leading = shape[transposed ? 1 : 2] + pad;
  const int64_t batch = leading * shape[transposed ? 2 : 1];
  return {buffer, dtype, pad, shape, {batch, transposed ? 1 : leading, transposed ? leading : 1}};
}

// `sizes` is [batch, m, n, k]. The bits of `form`: a transposed, b transposed, bias, accumulate.
Call matmul(DType from, DType to, const Shape& sizes, int form, int64_t pad) {
  Call call{.kind = CallKind::kMatMul,
            .attrs = {{"accumulate", (form & 8) != 0}},
            .inputs = {matrix(0, from, {sizes[0], sizes[1], sizes[3]}, (form & 1) != 0, pad),
                       matrix(1, from, {sizes[0], sizes[3], sizes[2]}, (form & 2) != 0, pad)},
            .outputs = {matrix(2, to, {sizes[0], sizes[1], sizes[2]}, false, pad)}};
  if ((form & 4) != 0) call.inputs.push_back({3, to, pad, {sizes[2]}, {1}});
  return call;
}

// Queries, keys and values lie side by side, as one projection leaves them.
void add_attention(std::vector<Call>& calls, const Shape& query, int64_t kv_heads, bool causal) {
  const int64_t width = query[3];
  const int64_t row = (query[2] + 2 * kv_heads) * width;
  const auto projections = [&](int buffer) {
    const Shape key = {query[0], query[1], kv_heads, width};
    const Shape strides = {query[1] * row, row, width, 1};
    return std::vector<View>{{buffer, kBFloat16, 0, query, strides},
                             {buffer, kBFloat16, query[2] * width, key, strides},
                             {buffer, kBFloat16, (query[2] + kv_heads) * width, key, strides}};
  };
  Call forward{.kind = CallKind::kAttention,
               .attrs = {{"scale", 4 / std::sqrt(static_cast<double>(width))}, {"causal", causal}},
               .inputs = projections(0),
               .outputs = {dense_view(1, {kBFloat16, query}),
                           dense_view(2, {kFloat32, {query[0], query[2], query[1]}})}};
  Call backward = forward;
  backward.kind = CallKind::kAttentionGrad;
  backward.inputs.insert(backward.inputs.end(), forward.outputs.begin(), forward.outputs.end());
  backward.inputs.push_back(dense_view(3, {kBFloat16, query}));
  backward.outputs = projections(4);
  for (Call* call : {&forward, &backward}) {
    call->workspace_bytes = cudnn_attention_workspace_bytes(*call);
    calls.push_back(*call);
  }
}

}  // namespace

// The sizes are [ids, height, width]. Ids go up to 200, so short tables skip some.
std::vector<Call> scatter_adds() {
  return {scatter_add(kInt32, kFloat32, {1, 200, 1}, false, false),
          scatter_add(kInt32, kBFloat16, {2048, 150, 40}, false, true),
          scatter_add(kInt64, kFloat32, {5000, 300, 7}, true, true),
          scatter_add(kInt64, kFloat64, {60, 100, 4500}, true, false)};
}

std::vector<Call> copies() {
  const auto copy = [](const View& from, const Shape& strides) {
    return Call{.kind = CallKind::kCopy,
                .inputs = {from},
                .outputs = {{1, from.dtype, 8, from.shape, strides}}};
  };
  return {copy({0, kBFloat16, 16, {5, 64}, {192, 1}}, {64, 1}),
          copy({0, kFloat32, 1, {3, 33, 17}, {1, 51, 3}}, {600, 18, 1}),
          copy({0, kInt64, 0, {4, 6}, {0, 1}}, {1, 4}), copy({0, kBool, 3, {100}, {1}}, {2}),
          copy({0, kFloat64, 2, {}, {}}, {})};
}

std::vector<Call> matmuls() {
  std::vector<Call> calls;
  const std::vector<std::pair<DType, DType>> types = {
      {kFloat32, kFloat32}, {kFloat64, kFloat64}, {kBFloat16, kBFloat16}, {kBFloat16, kFloat32}};
  for (const auto& [from, to] : types) {
    for (int form = 0; form < 16; ++form)
      calls.push_back(matmul(from, to, {1, 64, 96, 128}, form, 0));
    for (const int form : {0, 7, 9, 14}) {
      for (const Shape& sizes : {Shape{3, 5, 7, 11}, {1, 1, 9, 4}, {2, 9, 1, 4}, {1, 6, 5, 1}}) {
        calls.push_back(matmul(from, to, sizes, form, form % 2));
      }
    }
    for (const int shared : {0, 1}) {
      calls.push_back(matmul(from, to, {4, 16, 24, 32}, 0, 0));
      calls.back().inputs[shared].strides[0] = 0;
    }
  }
  return calls;
}

std::vector<Call> attentions() {
  std::vector<Call> calls;
  add_attention(calls, {2, 256, 4, 64}, 4, true);
  add_attention(calls, {2, 128, 8, 32}, 2, true);
  add_attention(calls, {1, 100, 4, 128}, 1, false);
  return calls;
}

}  // namespace shardwright::internal
