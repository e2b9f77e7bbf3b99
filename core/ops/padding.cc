// Padding with a number, or with a tensor's own elements.
#include <fmt/format.h>

#include "core/base/array.h"
#include "core/base/promotion.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// (before, after) for each dimension, from NumPy's "paddings" or PyTorch's "pad".
Shape widths_of(const Attrs& attrs, size_t ndim) {
  const bool from_last = attrs.contains("pad");
  const auto& given = attr<Shape>(attrs, from_last ? "pad" : "paddings");
  const bool for_all = given.size() == 1 || (!from_last && given.size() == 2);
  const bool fits =
      from_last ? given.size() % 2 == 0 && given.size() <= 2 * ndim : given.size() == 2 * ndim;
  if (!for_all && !fits) {
    throw ValueError(fmt::format(
        "the widths {} do not suit {} dimensions. Give a pair (before, after) for each dimension, "
        "or a flat list of pairs from the last dimension on.",
        to_string(given), ndim));
  }
  Shape widths(2 * ndim);
  for (size_t i = 0; i < (for_all ? widths.size() : given.size()); ++i) {
    widths[from_last ? 2 * (ndim - 1 - i / 2) + i % 2 : i] =
        checked_count("a width", given[i % given.size()], -kMaxElements);
  }
  return widths;
}

// For each padded place, the element that it repeats.
Tensor sources_of(const Tensor& places, int64_t size, const std::string& mode) {
  if (mode == "wrap" || mode == "circular") return places % size;
  if (mode != "reflect" || size == 1) return ops::clip(places, 0, size - 1);
  return (size - 1) - ops::abs(places % (2 * size - 2) - (size - 1));
}

Tensor pad(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = ops::identity(inputs[0]);
  const std::string& mode =
      choice_in(attrs, "mode", {"constant", "reflect", "edge", "replicate", "wrap", "circular"});
  if (mode != "constant" && real_of(number_in(attrs, "value")) != 0) {
    throw ValueError(
        fmt::format("value needs the mode 'constant', and has no effect with '{}'", mode));
  }
  const Shape widths = widths_of(attrs, x.ndim());
  for (int64_t d = 0; d < x.ndim(); ++d) {
    const int64_t dropped = std::max<int64_t>(-widths[2 * d], 0);
    const int64_t size = x.shape()[d] - dropped - std::max<int64_t>(-widths[2 * d + 1], 0);
    if (size < x.shape()[d]) x = ops::narrow(x, d, dropped, size);
    const int64_t before = std::max<int64_t>(widths[2 * d], 0);
    const int64_t padded = before + size + std::max<int64_t>(widths[2 * d + 1], 0);
    if (padded == size) continue;
    if (mode == "constant") {
      x = placed(x, d, before, padded, 1, number_in(attrs, "value"));
    } else if (size == 0) {
      throw ValueError(fmt::format("dimension {} has no element to repeat", d));
    } else {
      x = ops::gather(x, sources_of(iota(x, padded) - before, size, mode), d);
    }
    check_shape(x.shape(), 0);
  }
  return x;
}

}  // namespace

void declare_padding(OpList& op) {
  op("Pad")
      .inputs({"x"})
      .doc(
          "Adds elements before and after each dimension. A flat list begins with the last "
          "dimension, as in PyTorch, and a list of pairs with the first, as in NumPy. A negative "
          "width removes some. `mode` is 'constant', 'reflect', 'edge' ('replicate') or 'wrap' "
          "('circular').")
      .settings("pairs paddings, str mode='constant', number value=0")
      .function("pad", "Tensor x, int[] pad, str mode='constant', number value=None")
      .function("pad", "Tensor x, pairs pad_width:paddings, str mode='constant', number value=0")
      .moves(Movement::kComposed)
      .composite(pad);
}

}  // namespace shardwright::internal
