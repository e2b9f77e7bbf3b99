#include "core/device/call.h"

#include <fmt/format.h>

#include <array>
#include <map>

#include "core/ops/convolution_sizes.h"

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

int64_t distinct_bytes(const View& view) {
  int64_t bytes = size_of(view.dtype);
  for (size_t d = 0; d < view.shape.size(); ++d)
    bytes *= view.strides[d] == 0 ? std::min<int64_t>(view.shape[d], 1) : view.shape[d];
  return bytes;
}

// A look-up reads only some of its table.
std::vector<int64_t> bytes_loaded(const Call& call) {
  std::vector<int64_t> loaded(call.inputs.size());
  const std::vector<uint64_t> varies = free_indices(call.body);
  for (size_t t = 0; t < varies.size(); ++t) {
    const Term& term = call.body.terms[t];
    if (term.code != Code::kLoad) continue;
    int64_t bytes = size_of(term.type);
    for (size_t i = 0; i < call.body.extents.size(); ++i)
      bytes *= (varies[t] >> i & 1) != 0 ? call.body.extents[i] : 1;
    loaded[term.integer] += bytes;
  }
  return loaded;
}

}  // namespace

bool has_flag(const Call& call, std::string_view name) {
  return call.attrs.contains(name) && attr<bool>(call.attrs, name);
}

int64_t memory_bytes(const Call& call) {
  const std::vector<int64_t> loaded = bytes_loaded(call);
  // Views of one buffer may overlap, but together hold no more than lies up to the furthest's end.
  struct Read {
    int64_t bytes = 0;
    int64_t end = 0;
  };
  std::map<int, Read> reads;
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    const int64_t whole = distinct_bytes(call.inputs[k]);
    Read& read = reads[call.inputs[k].buffer];
    read.bytes += call.kind == CallKind::kGenerated ? std::min(whole, loaded[k]) : whole;
    read.end = std::max(read.end, reach(call.inputs[k]));
  }
  int64_t bytes = 0;
  for (const auto& [buffer, read] : reads) bytes += std::min(read.bytes, read.end);
  const bool accumulates = has_flag(call, "accumulate");
  for (const View& view : call.outputs) {
    int64_t written = distinct_bytes(view);
    if (accumulates && call.kind == CallKind::kScatterAdd)
      written = std::min(written, element_count(call.inputs[1].shape) * size_of(view.dtype));
    bytes += accumulates ? 2 * written : written;
  }
  return bytes;
}

int64_t matrix_flops(const Call& call) {
  if (call.kind == CallKind::kMatMul) {
    return 2 * element_count(call.outputs[0].shape) * call.inputs[0].shape[2];
  }
  if (call.kind == CallKind::kConvolve) return 2 * element_count(Convolution(call).as_product());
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
  constexpr std::array kNames = {"generated",   "copy",     "matmul", "attention", "attention_grad",
                                 "scatter_add", "transfer", "lapack", "native",    "convolve"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe(const Call& call) {
  const std::string attrs = call.attrs.empty() ? "" : "{" + describe(call.attrs) + "}";
  return fmt::format("{}{} \"{}\" ({}) -> ({})", describe(call.kind), attrs, call.name,
                     describe_views(call.inputs), describe_views(call.outputs));
}

}  // namespace shardwright::internal
