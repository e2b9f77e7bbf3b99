#include "core/device/call.h"

#include <fmt/format.h>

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

bool has_flag(const Call& call, std::string_view name) {
  return call.attrs.contains(name) && attr<bool>(call.attrs, name);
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

std::string describe(CallKind kind) { return std::string(kind.name()); }

std::string describe(const Call& call) {
  const std::string attrs = call.attrs.empty() ? "" : "{" + describe(call.attrs) + "}";
  return fmt::format("{}{} \"{}\" ({}) -> ({})", describe(call.kind), attrs, call.name,
                     describe_views(call.inputs), describe_views(call.outputs));
}

}  // namespace shardwright::internal
