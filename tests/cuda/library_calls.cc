#include "tests/cuda/library_calls.h"

#include <cmath>

#include "core/ops/convolution_sizes.h"
#include "kernels/call_cost.h"
#include "kernels/library/cudnn_attention.h"

namespace shardwright::internal {
namespace {

using enum DType;

// With `pad` elements before it and after each row or column.
View matrix(int buffer, DType dtype, const Shape& shape, bool transposed, int64_t pad) {
  const int64_t leading = shape[transposed ? 1 : 2] + pad;
  const int64_t batch = leading * shape[transposed ? 2 : 1];
  return {buffer, dtype, pad, shape, {batch, transposed ? 1 : leading, transposed ? leading : 1}};
}

// Each sample's second document starts after three quarters of it, less the sample's number.
Array starts_of_two_documents(int64_t batch, int64_t queries) {
  Array starts(kInt32, {batch, queries});
  for (int64_t i = 0; i < starts.size(); ++i) {
    const int64_t start = queries * 3 / 4 - i / queries;
    starts.set(i, static_cast<double>(i % queries >= start ? start : 0));
  }
  return starts;
}

// Queries, keys and values lie side by side in one buffer, as one projection leaves them, or else
// one after another.
std::vector<View> attention_heads(const AttentionForm& form, int buffer, bool side_by_side) {
  const Shape& query = form.query;
  const Shape key = {query[0], form.keys == 0 ? query[1] : form.keys, form.kv_heads, query[3]};
  const Shape value = {key[0], key[1], key[2], form.value_width == 0 ? key[3] : form.value_width};
  const int64_t row = query[2] * query[3] + key[2] * (key[3] + value[3]);
  std::vector<View> heads;
  int64_t offset = 0;
  for (const Shape& shape : {query, key, value}) {
    const Shape joined = {std::max(query[1], key[1]) * row, row, shape[3], 1};
    heads.push_back(
        {buffer, kBFloat16, offset, shape, side_by_side ? joined : dense_strides(shape)});
    offset += side_by_side ? shape[2] * shape[3] : element_count(shape);
  }
  return heads;
}

void expect_near(const RunCall& run, const Call& call, const Contents& start, double tolerance) {
  SCOPED_TRACE(describe(call));
  const Contents expected = run_call(Runner::kReference, call, start);
  Contents actual;
  ASSERT_NO_THROW(actual = run(call, start));
  for (const View& view : call.outputs) {
    // Attention's log-sum-exp is float32, and is held to more than its other results.
    EXPECT_LE(relative_error(actual.at(view.buffer), expected.at(view.buffer)),
              view.dtype == kFloat32 ? std::min(tolerance, 1e-3) : tolerance);
  }
}

}  // namespace

Call scatter_add(DType ids, DType rows, const Shape& sizes, bool accumulate, bool has_argument) {
  return {.kind = CallKind("scatter_add"),
          .attrs = {{"accumulate", accumulate}},
          .inputs = {dense_view(0, {ids, {sizes[0]}}), dense_view(1, {rows, {sizes[0], sizes[2]}})},
          .outputs = {dense_view(2, {rows == kBFloat16 ? kFloat32 : rows, {sizes[1], sizes[2]}})},
          .arguments = std::vector<int>(has_argument ? 1 : 0)};
}

// Ids go up to 200, so short tables skip some.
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

Call matmul(DType from, DType to, const Shape& sizes, int form, int64_t pad) {
  Call call{
      .kind = CallKind::kMatMul,
      .attrs = {{"accumulate", (form & kAccumulating) != 0}},
      .inputs = {matrix(0, from, {sizes[0], sizes[1], sizes[3]}, (form & kTransposedA) != 0, pad),
                 matrix(1, from, {sizes[0], sizes[3], sizes[2]}, (form & kTransposedB) != 0, pad)},
      .outputs = {matrix(2, to, {sizes[0], sizes[1], sizes[2]}, false, pad)}};
  if ((form & kWithBias) != 0) call.inputs.push_back({3, to, pad, {sizes[2]}, {1}});
  return call;
}

std::vector<Call> matmuls(DType from, DType to) {
  std::vector<Call> calls;
  for (int form = 0; form < 16; ++form) calls.push_back(matmul(from, to, {1, 64, 96, 128}, form));
  for (const int form : {0, 7, 9, 14}) {
    for (const Shape& sizes : {Shape{3, 5, 7, 11}, {1, 1, 9, 4}, {2, 9, 1, 4}, {1, 6, 5, 1}}) {
      calls.push_back(matmul(from, to, sizes, form, form % 2));
    }
  }
  for (const int shared : {0, 1}) {
    calls.push_back(matmul(from, to, {4, 16, 24, 32}, 0));
    calls.back().inputs[shared].strides[0] = 0;
  }
  return calls;
}

AttentionCalls attention(const AttentionForm& form) {
  using enum AttentionInput;
  const Shape& query = form.query;
  AttentionArrays inputs = form.inputs;
  if (form.packed) inputs[kStarts] = starts_of_two_documents(query[0], query[1]);
  AttentionSpec spec = form.spec;
  spec.scale = 4 / std::sqrt(static_cast<double>(query[3]));
  spec.causal = form.causal;
  for (const auto& [input, array] : inputs) spec.set(input);
  std::string masking = spec.has(kMask) || spec.has(kBias) ? "bias" : form.masking;
  if (masking.empty() && (spec.has(kStarts) || spec.has(kKeyDocuments) || spec.has(kKeyMask)))
    masking = "ragged";

  const std::vector<View> heads = attention_heads(form, 0, masking != "ragged");
  const Shape result = {query[0], query[1], query[2], heads[2].shape[3]};
  Call forward{.kind = kAttentionCall,
               .attrs = spec.attrs(),
               .inputs = heads,
               .outputs = {dense_view(1, {kBFloat16, result}),
                           dense_view(2, {kFloat32, {query[0], query[2], query[1]}})}};
  if (!masking.empty()) forward.attrs["masking"] = masking;
  Call backward = forward;
  backward.kind = kAttentionGradCall;
  backward.inputs.insert(backward.inputs.end(), forward.outputs.begin(), forward.outputs.end());
  backward.inputs.push_back(dense_view(3, {kBFloat16, result}));
  backward.outputs = attention_heads(form, 4, masking != "ragged");
  Contents masks;
  for (Call* call : {&forward, &backward}) {
    for (const auto& [input, array] : inputs) {
      const int buffer = 5 + static_cast<int>(input);
      call->inputs.push_back(dense_view(buffer, {array.dtype(), array.shape()}));
      masks[buffer] = array;
    }
    call->workspace_bytes = cudnn_attention_workspace_bytes(*call, make_target(DeviceKind::kCuda));
  }
  return {forward, backward, masks};
}

std::vector<Call> convolutions(DType dtype, const Shape& x, const Shape& w, const Attrs& attrs) {
  const size_t dims = x.size() - 2;
  Shape y = {x[0], w[0]};
  for (size_t d = 0; d < dims; ++d) {
    const auto number = [&](const char* name) { return per_dimension(attrs, name, dims, 0)[d]; };
    y.push_back(window_count(x[d + 2] + 2 * number("padding"), w[d + 2], number("stride"),
                             number("dilation")));
  }
  const auto operand = [&](int buffer, const Shape& shape) {
    return View{buffer, dtype, 0, shape, channels_last_strides(shape)};
  };
  const auto giving = [&](std::string wanted, const Shape& a, const Shape& b, const Shape& result) {
    Call call{.kind = CallKind("convolve"),
              .attrs = attrs,
              .inputs = {operand(0, a), operand(1, b)},
              .outputs = {operand(2, result)}};
    call.attrs["wanted"] = std::move(wanted);
    call.workspace_bytes = 2 * memory_bytes(call) + (1 << 20);
    return call;
  };
  return {giving("y", x, w, y), giving("x", y, w, x), giving("w", x, y, w)};
}

// TF32 would miss the bound for float32 by a factor of a hundred.
void expect_right(const RunCall& run, const Call& call) {
  const std::map<DType, double> tolerances = {
      {kBFloat16, 1e-2}, {kFloat16, 2e-3}, {kFloat32, 5e-6}, {kFloat64, 1e-13}};
  expect_near(run, call, random_contents(call), tolerances.at(call.outputs[0].dtype));
}

void expect_right(const RunCall& run, const AttentionCalls& calls, double tolerance) {
  const auto& [forward, backward, masks] = calls;
  Contents start = random_contents(backward);
  for (const auto& [buffer, array] : masks) start[buffer] = array;
  expect_near(run, forward, start, std::min(tolerance, 2e-2));
  expect_near(run, backward, run_call(Runner::kReference, forward, start), tolerance);
}

}  // namespace shardwright::internal
