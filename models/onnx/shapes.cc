// Operators that move elements by their places alone.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

// The dimensions that `given` names or, if it names none, the first `count`.
Axes or_first(Axes given, size_t count, const Tensor& x) {
  if (given.empty()) {
    given.resize(count);
    std::iota(given.begin(), given.end(), 0);
  }
  require(given.size() == count, fmt::format("it has {} axes for {} numbers", given.size(), count));
  for (int64_t& axis : given) axis = checked_axis(axis, x.ndim());
  return given;
}

Tensor reshaped(Use& n) {
  Shape shape = n.integers("shape", 1);
  const bool copies = !n.flag("allowzero");
  for (size_t d = 0; copies && d < shape.size(); ++d) {
    if (shape[d] == 0) shape[d] = n[0].shape()[checked_axis(static_cast<int64_t>(d), n[0].ndim())];
  }
  return n[0].reshape(shape);
}

Tensor flattened(Use& n) {
  const Shape shape = n[0].shape();
  const int64_t axis = n.integer("axis") == n[0].ndim() ? n[0].ndim() : n.axis(shape.size());
  return n[0].reshape({element_count({shape.begin(), shape.begin() + axis}),
                       element_count({shape.begin() + axis, shape.end()})});
}

Tensor squeezed(Use& n) {
  const Axes axes = n.integers("axes", 1);
  for (const int64_t axis : axes)
    require(n[0].shape()[checked_axis(axis, n[0].ndim())] == 1,
            fmt::format("dimension {} is not of size 1", axis));
  return n.has(1) && axes.empty() ? ops::identity(n[0]) : ops::squeeze(n[0], axes);
}

Tensor unsqueezed(Use& n) {
  Shape shape = n[0].shape();
  const Axes given = n.integers("axes", 1);
  std::set<int64_t> axes;
  for (const int64_t axis : given) axes.insert(checked_axis(axis, shape.size() + given.size()));
  require(axes.size() == given.size(), "it names an axis twice");
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return n[0].reshape(shape);
}

Tensors split(Use& n) {
  const int64_t axis = n.axis(n[0].ndim());
  const int64_t parts = std::ssize(n.wanted);
  require(parts > 0 && n.get<int64_t>("num_outputs", parts) == parts,
          "it must have num_outputs outputs");
  Shape sizes = n.integers("split", 1);
  const int64_t size = n[0].shape()[axis];
  const int64_t each = (size + parts - 1) / parts;
  for (int64_t k = std::ssize(sizes) == 0 ? 0 : parts; k < parts; ++k)
    sizes.push_back(std::clamp<int64_t>(size - k * each, 0, each));
  require(std::ssize(sizes) == parts, "it must have an output for each size");
  return parts == 1 ? Tensors{ops::identity(n[0])} : ops::split_with_sizes(n[0], sizes, axis);
}

Tensor sliced(Use& n) {
  const Shape starts = n.integers("starts", 1);
  const Shape ends = n.integers("ends", 2);
  const Axes axes = or_first(n.integers("axes", 3), starts.size(), n[0]);
  const Shape steps = n.has(4) ? n.integers(4) : Shape(starts.size(), 1);
  require(ends.size() == starts.size() && steps.size() == starts.size(),
          "starts, ends and steps must be equally long");
  Shape begin(n[0].ndim());
  Shape end = n[0].shape();
  Shape strides(n[0].ndim(), 1);
  for (size_t i = 0; i < axes.size(); ++i) {
    // Going back from before the first element, ONNX still takes that one.
    begin[axes[i]] = std::max(starts[i], -n[0].shape()[axes[i]]);
    end[axes[i]] = ends[i];
    strides[axes[i]] = steps[i];
  }
  return ops::strided_slice(n[0], begin, end, strides);
}

Tensor padded(Use& n) {
  const Shape pads = n.integers("pads", 1);
  require(pads.size() % 2 == 0 && (n.has(3) || std::ssize(pads) == 2 * n[0].ndim()),
          "it needs two pads for each axis");
  const Axes axes = or_first(n.has(3) ? n.integers(3) : Axes(), pads.size() / 2, n[0]);
  Shape widths(2 * n[0].ndim());
  for (size_t i = 0; i < pads.size(); ++i)
    widths[2 * axes[i % axes.size()] + i / axes.size()] = pads[i];
  const std::string mode = n.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Operand value = mode != "constant" ? false
                        : n.has(2)         ? n.beside(2, n[0])
                        : n.has("value")   ? Operand(n.real("value"))
                                           : false;
  if (!std::holds_alternative<Tensor>(value.value)) return ops::pad(n[0], widths, mode, value);
  const Tensor inside =
      ops::pad(filled(n.graph, n[0].shape(), 1, DType::kBool), widths, mode, false);
  return ops::where(inside, ops::pad(n[0], widths, mode, false), n[2].reshape({}));
}

Tensor centred(Use& n) {
  const Shape sizes = n.integers(1);
  const Axes axes = or_first(n.get<Shape>("axes", {}), sizes.size(), n[0]);
  Shape widths(2 * n[0].ndim());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t more = checked_count("a size", sizes[i], 0) - n[0].shape()[axes[i]];
    widths[2 * axes[i]] = more / 2;
    widths[2 * axes[i] + 1] = more - more / 2;
  }
  return ops::pad(n[0], widths, "constant", false);
}

Tensor rearranged(Use& n, bool to_space) {
  const Shape s = n[0].shape();
  require(s.size() == 4, "its input must be [batch, channels, height, width]");
  const int64_t b = checked_count("blocksize", n.integer("blocksize"), 1, 1 << 16);
  const bool blocks_first = n.choice("mode", {"DCR", "CRD"}) == "DCR";
  if (!to_space) {
    return n[0]
        .reshape({s[0], s[1], s[2] / b, b, s[3] / b, b})
        .transpose(blocks_first ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4})
        .reshape({s[0], s[1] * b * b, s[2] / b, s[3] / b});
  }
  const int64_t c = s[1] / b / b;
  const Tensor blocks =
      blocks_first ? n[0].reshape({s[0], b, b, c, s[2], s[3]}).transpose({0, 3, 4, 1, 5, 2})
                   : n[0].reshape({s[0], c, b, b, s[2], s[3]}).transpose({0, 1, 4, 2, 5, 3});
  return blocks.reshape({s[0], c, s[2] * b, s[3] * b});
}

}  // namespace

void declare_shapes(Operators& add) {
  add("Reshape", reshaped);
  add("Flatten", flattened);
  add("Squeeze", squeezed);
  add("Unsqueeze", unsqueezed);
  add("Transpose", [](Use& n) { return n[0].transpose(n.get<Shape>("perm", {})); });
  add("Expand", [](Use& n) {
    return ops::broadcast_to(n[0], broadcast_shape({n[0].shape(), n.integers(1)}));
  });
  add(
      "Tile", [](Use& n) { return ops::tile(n[0], n.integers(1)); }, 6);
  add("Concat", [](Use& n) { return ops::concat(n.inputs, n.get<int64_t>("axis", 1)); });
  add("Split", split, 2);
  add("Slice", sliced);
  add("Pad", padded, 2);
  add("CenterCropPad", centred);
  add("DepthToSpace", [](Use& n) { return rearranged(n, true); });
  add("SpaceToDepth", [](Use& n) { return rearranged(n, false); });
  add("Trilu", [](Use& n) {
    const int64_t k = n.has(1) ? n.integer(1) : 0;
    return n.flag("upper") ? ops::triu(n[0], k) : ops::tril(n[0], k);
  });
}

}  // namespace shardwright::internal::onnx
