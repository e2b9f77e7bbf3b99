// Joining tensors along a dimension, and splitting one.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMaxParts = 16384;
// Each element of a Join looks at every part, so more are joined as a tree.
constexpr int64_t kPartsInJoin = 8;

// The element of `input` that lies at `at` when the input begins at `start` along `axis`. Outside
// the input it is the nearest element, so that the load is always in bounds.
Expr load_placed(Body& body, int input, Exprs at, int64_t axis, int64_t start) {
  const int64_t last = body.shape(input)[axis] - 1;
  if (last == 0) {
    at[axis] = body.integer(0);
  } else {
    const Expr shifted = binary(Code::kMax, at[axis] - body.integer(start), body.integer(0));
    at[axis] = binary(Code::kMin, shifted, body.integer(last));
  }
  return body.load(input, at);
}

void join_body(Body& body) {
  Shape shape = body.shape(0);
  const auto axis = body.get<int64_t>("axis");
  Shape starts;
  shape[axis] = 0;
  for (int i = 0; i < body.input_count(); ++i) {
    starts.push_back(shape[axis]);
    shape[axis] += body.shape(i)[axis];
  }
  const Exprs at = body.indices(shape);
  Expr value = load_placed(body, 0, at, axis, 0);
  for (int i = 1; i < body.input_count(); ++i) {
    const Expr element = load_placed(body, i, at, axis, starts[i]);
    value = select(at[axis] < body.integer(starts[i]), value, element);
  }
  body.store(at, value, body.dtype(0));
}

Tensor concat(const Tensors& inputs, const Attrs& attrs) {
  checked_count("the number of tensors", std::ssize(inputs), 1, kMaxParts);
  const Shape first = inputs[0].shape();
  const int64_t axis = axis_of(attrs, first.size());
  DType dtype = DType::kBool;
  Tensors parts;
  for (const Tensor& part : inputs) {
    Shape shape = part.shape();
    if (shape.size() == first.size() && std::exchange(shape[axis], first[axis]) > 0) {
      parts.push_back(part);
    }
    if (shape != first) {
      throw ValueError(fmt::format("the shapes {} and {} may differ only in dimension {}",
                                   to_string(first), to_string(part.shape()), axis));
    }
    dtype = promote(dtype, part.dtype());
  }
  if (parts.size() <= 1) return (parts.empty() ? inputs : parts)[0].astype(dtype);
  for (Tensor& part : parts) part = converted(part, dtype);
  while (parts.size() > 1) {
    Tensors joined;
    for (auto next = parts.begin(); next != parts.end();) {
      const auto from = std::exchange(next, next + std::min(kPartsInJoin, parts.end() - next));
      joined.push_back(next - from == 1 ? *from : apply("Join", {from, next}, {{"axis", axis}}));
    }
    parts = std::move(joined);
  }
  return parts[0];
}

// A dimension whose size is the result's in every part is one index, and the other cannot be
// sharded.
Rule concat_rule(const Types& inputs, const Types& outputs) {
  Rule rule;
  rule.inputs.resize(inputs.size());
  rule.outputs.resize(1);
  for (size_t d = 0; d < outputs[0].shape.size(); ++d) {
    const int64_t size = outputs[0].shape[d];
    const bool shared = std::all_of(inputs.begin(), inputs.end(),
                                    [&](const TensorType& part) { return part.shape[d] == size; });
    const int index = rule.add(size, shared);
    rule.outputs[0].push_back({index});
    for (size_t i = 0; i < inputs.size(); ++i) {
      rule.inputs[i].push_back({shared ? index : rule.add(inputs[i].shape[d], false)});
    }
  }
  return rule;
}

Tensors parts_of(const Tensor& x, int64_t axis, const Shape& sizes) {
  Tensors parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    parts.push_back(ops::narrow(x, axis, start, size));
    start += size;
  }
  return parts;
}

Tensors concat_gradient(const Backward& b) {
  const int64_t axis = axis_of(b.attrs, b.y().ndim());
  Shape sizes;
  for (const Tensor& part : b.inputs) sizes.push_back(part.shape()[axis]);
  return parts_of(b.dy(), axis, sizes);
}

Tensor stack(const Tensors& inputs, const Attrs& attrs) {
  Tensors parts;
  for (const Tensor& part : inputs) {
    if (part.shape() != inputs[0].shape()) {
      throw ValueError(fmt::format("the shapes {} and {} must be equal",
                                   to_string(inputs[0].shape()), to_string(part.shape())));
    }
    parts.push_back(ops::expand_dims(part, attr<int64_t>(attrs, "axis")));
  }
  return ops::concat(parts, attr<int64_t>(attrs, "axis"));
}

// Parts of `each` elements, and a shorter last one.
Shape runs_of(int64_t total, int64_t each) {
  const int64_t count = (total + each - 1) / each;
  Shape sizes(checked_count("the number of parts", std::max<int64_t>(count, 1), 1, kMaxParts),
              each);
  sizes.back() = total - each * (std::ssize(sizes) - 1);
  return sizes;
}

Shape equal_sizes(int64_t total, const Attrs& attrs) {
  const int64_t count =
      checked_count("the number of parts", attr<int64_t>(attrs, "output_num"), 1, kMaxParts);
  if (total % count != 0) {
    throw ValueError(fmt::format(
        "a dimension of {} does not split into {} equal parts. chunk makes unequal ones.", total,
        count));
  }
  return Shape(count, total / count);
}

Shape sizes_between(int64_t total, const Attrs& attrs) {
  Shape sizes;
  int64_t done = 0;
  for (int64_t index : attr<Shape>(attrs, "indices")) {
    index = std::clamp<int64_t>(index < 0 ? index + total : index, 0, total);
    if (index < done) throw ValueError("the indices must be in ascending order");
    sizes.push_back(index - done);
    done = index;
  }
  sizes.push_back(total - done);
  return sizes;
}

Shape given_sizes(int64_t total, const Attrs& attrs) {
  const auto& sizes = attr<Shape>(attrs, "sizes");
  if (sizes.size() == 1) return runs_of(total, checked_count("the size", sizes[0], 1));
  int64_t left = total;
  for (int64_t size : sizes) left -= checked_count("each size", size, 0, total);
  if (sizes.empty() || left != 0) {
    throw ValueError(fmt::format("the sizes {} must add up to {}", to_string(sizes), total));
  }
  return sizes;
}

Shape chunk_sizes(int64_t total, const Attrs& attrs) {
  const int64_t count = checked_count("chunks", attr<int64_t>(attrs, "chunks"), 1);
  return runs_of(total, std::max<int64_t>((total + count - 1) / count, 1));
}

Tensors unstack(const Tensors& x, const Attrs& attrs) {
  const int64_t axis = axis_of(attrs, x[0].ndim());
  Tensors parts = ops::split_with_sizes(x[0], {1}, axis);
  for (Tensor& part : parts) part = ops::squeeze(part, {axis});
  return parts;
}

}  // namespace

void declare_joins(OpList& op) {
  op("Join").inputs({"parts..."}).moves(Movement::kConcat).body(join_body);
  op("Concat")
      .inputs({"tensors..."})
      .moves(Movement::kConcat)
      .batches(Batching::kAlongAxis)
      .doc("Joins tensors along a dimension that they have.")
      .settings("int axis=0")
      .function("concat concatenate cat")
      .composite(concat)
      .rule(concat_rule)
      .gradient(concat_gradient);
  op("Stack")
      .inputs({"tensors..."})
      .moves(Movement::kComposed)
      .doc("Joins tensors along a new dimension.")
      .settings("int axis=0")
      .function("stack")
      .composite(stack);
  const auto splitter = [&](const char* name, const char* doc, const char* settings,
                            Shape (*sizes)(int64_t, const Attrs&)) -> Op& {
    return op(name)
        .inputs({"x"})
        .doc(doc)
        .settings(settings)
        .traits(kFree | kList)
        .moves(Movement::kComposed)
        .batches(Batching::kAlongAxis)
        .composite([sizes](const Tensors& x, const Attrs& attrs) {
          const int64_t axis = axis_of(attrs, x[0].ndim());
          return parts_of(x[0], axis, sizes(x[0].shape()[axis], attrs));
        })
        .gradient(
            [](const Backward& b) { return ops::concat(b.grads, attr<int64_t>(b.attrs, "axis")); });
  };
  splitter("Split", "That many equal parts. The function `split` follows NumPy.",
           "int axis=0, int output_num=1", equal_sizes)
      .function("split", "Tensor x, int sections:output_num, int axis=0");
  splitter("SplitAt", "The parts between these indices.", "int[] indices, int axis=0",
           sizes_between)
      .function("split");
  splitter("SplitSizes",
           "Parts of one size, or of these sizes. The method `split` follows PyTorch.",
           "int[] sizes, int axis=0", given_sizes)
      .function("split_with_sizes .split");
  splitter("Chunk", "At most that many parts, of which the last may be shorter.",
           "int chunks, int axis=0", chunk_sizes)
      .function("chunk .chunk");
  op("Unstack")
      .inputs({"x"})
      .doc("Each slice along `axis`, without that dimension.")
      .settings("int axis=0")
      .function(with_methods("unstack unbind"))
      .traits(kFree | kList)
      .moves(Movement::kComposed)
      .composite(unstack);
}

}  // namespace shardwright::internal
