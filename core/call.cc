#include "core/call.h"

#include <fmt/format.h>

#include <array>

namespace shardwright::internal {
namespace {

std::string describe_views(const std::vector<View>& views) {
  std::vector<std::string> parts;
  for (const View& view : views) {
    std::string text = fmt::format("b{}:{}", view.buffer, describe({view.dtype, view.shape}));
    if (view.offset != 0) text += fmt::format("+{}", view.offset);
    if (view.strides != dense_strides(view.shape)) text += " by " + to_string(view.strides);
    parts.push_back(std::move(text));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

int64_t matrix_flops(const Call& call) {
  if (call.kind == CallKind::kMatMul) {
    return 2 * element_count(call.outputs[0].shape) * call.inputs[0].shape[2];
  }
  if (call.kind != CallKind::kAttention && call.kind != CallKind::kAttentionGrad) return 0;
  // The forward pass has two products and the backward pass four; scores made again do not count.
  const int64_t products = call.kind == CallKind::kAttention ? 2 : 4;
  const int64_t each = 2 * element_count(call.inputs[0].shape) * call.inputs[1].shape[1];
  return products * each / (attr<bool>(call.attrs, "causal") ? 2 : 1);
}

int64_t reach(const View& view) {
  if (element_count(view.shape) == 0) return 0;
  int64_t last = view.offset;
  for (size_t d = 0; d < view.shape.size(); ++d) last += (view.shape[d] - 1) * view.strides[d];
  return (last + 1) * size_of(view.dtype);
}

View dense_view(int buffer, const TensorType& type) {
  return {buffer, type.dtype, 0, type.shape, dense_strides(type.shape)};
}

std::string describe(CallKind kind) {
  constexpr std::array kNames = {"generated",      "copy",        "matmul",  "attention",
                                 "attention_grad", "scatter_add", "transfer"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe(const Call& call) {
  const std::string attrs = call.attrs.empty() ? "" : "{" + describe(call.attrs) + "}";
  return fmt::format("{}{} \"{}\" ({}) -> ({})", describe(call.kind), attrs, call.name,
                     describe_views(call.inputs), describe_views(call.outputs));
}

}  // namespace shardwright::internal
