// The ops that move elements: shapes, slices, padding, joins and look-ups.
#pragma once

#include <string>
#include <vector>

#include "core/graph/primitive.h"
#include "core/ops/elementwise.h"

namespace shardwright::ops {

struct Identity : Primitive {
  Identity() : Primitive("Identity") {}
};
inline Tensor identity(const Operand& x) { return Identity()(x); }

struct Reshape : Primitive {
  explicit Reshape(const Shape& shape) : Primitive("Reshape", {{"shape", shape}}) {}
};
inline Tensor reshape(const Operand& x, const Shape& shape) { return Reshape(shape)(x); }

struct Flatten : Primitive {
  explicit Flatten(int64_t start_dim = 1, int64_t end_dim = -1)
      : Primitive("Flatten", {{"start_dim", start_dim}, {"end_dim", end_dim}}) {}
};
inline Tensor flatten(const Operand& x, int64_t start_dim = 0, int64_t end_dim = -1) {
  return Flatten(start_dim, end_dim)(x);
}

struct Squeeze : Primitive {
  explicit Squeeze(const Axes& axes = {}) : Primitive("Squeeze", {{"axes", axes}}) {}
};
inline Tensor squeeze(const Operand& x, const Axes& axes = {}) { return Squeeze(axes)(x); }

struct ExpandDims : Primitive {
  explicit ExpandDims(int64_t axis) : Primitive("ExpandDims", {{"axis", axis}}) {}
};
inline Tensor expand_dims(const Operand& x, int64_t axis) { return ExpandDims(axis)(x); }

struct Transpose : Primitive {
  explicit Transpose(const Axes& order = {}) : Primitive("Transpose", {{"order", order}}) {}
};
inline Tensor transpose(const Operand& x, const Axes& order = {}) { return Transpose(order)(x); }

struct SwapAxes : Primitive {
  SwapAxes(int64_t dim0, int64_t dim1) : Primitive("SwapAxes", {{"dim0", dim0}, {"dim1", dim1}}) {}
};
inline Tensor swapaxes(const Operand& x, int64_t dim0, int64_t dim1) {
  return SwapAxes(dim0, dim1)(x);
}

struct BroadcastTo : Primitive {
  explicit BroadcastTo(const Shape& shape) : Primitive("BroadcastTo", {{"shape", shape}}) {}
};
inline Tensor broadcast_to(const Operand& x, const Shape& shape) { return BroadcastTo(shape)(x); }

struct Tile : Primitive {
  explicit Tile(const Shape& reps) : Primitive("Tile", {{"reps", reps}}) {}
};
inline Tensor tile(const Operand& x, const Shape& reps) { return Tile(reps)(x); }

struct RepeatInterleave : Primitive {
  RepeatInterleave(int64_t repeats, int64_t axis)
      : Primitive("RepeatInterleave", {{"repeats", repeats}, {"axis", axis}}) {}
};
inline Tensor repeat_interleave(const Operand& x, int64_t repeats, int64_t axis) {
  return RepeatInterleave(repeats, axis)(x);
}

struct Roll : Primitive {
  explicit Roll(const Shape& shifts, const Axes& axes = {})
      : Primitive("Roll", {{"shifts", shifts}, {"axes", axes}}) {}
};
inline Tensor roll(const Operand& x, const Shape& shifts, const Axes& axes = {}) {
  return Roll(shifts, axes)(x);
}

struct Flip : Primitive {
  explicit Flip(const Axes& axes = {}) : Primitive("Flip", {{"axes", axes}}) {}
};
inline Tensor flip(const Operand& x, const Axes& axes = {}) { return Flip(axes)(x); }

struct Tril : Primitive {
  explicit Tril(int64_t diagonal = 0) : Primitive("Tril", {{"diagonal", diagonal}}) {}
};
inline Tensor tril(const Operand& x, int64_t diagonal = 0) { return Tril(diagonal)(x); }

struct Triu : Primitive {
  explicit Triu(int64_t diagonal = 0) : Primitive("Triu", {{"diagonal", diagonal}}) {}
};
inline Tensor triu(const Operand& x, int64_t diagonal = 0) { return Triu(diagonal)(x); }

struct Narrow : Primitive {
  Narrow(int64_t axis, int64_t start, int64_t length)
      : Primitive("Narrow", {{"axis", axis}, {"start", start}, {"length", length}}) {}
};
inline Tensor narrow(const Operand& x, int64_t axis, int64_t start, int64_t length) {
  return Narrow(axis, start, length)(x);
}

struct StridedSlice : Primitive {
  StridedSlice(const Shape& begin, const Shape& end, const Shape& strides = {})
      : Primitive("StridedSlice", {{"begin", begin}, {"end", end}, {"strides", strides}}) {}
};
inline Tensor strided_slice(const Operand& x, const Shape& begin, const Shape& end,
                            const Shape& strides = {}) {
  return StridedSlice(begin, end, strides)(x);
}

// `paddings` is (before, after) for each dimension in turn, the first dimension first.
struct Pad : Primitive {
  explicit Pad(const Shape& paddings, const std::string& mode = "constant",
               const Operand& value = 0)
      : Primitive("Pad",
                  {{"paddings", paddings}, {"mode", mode}, {"value", internal::number_of(value)}}) {
  }
};
inline Tensor pad(const Operand& x, const Shape& paddings, const std::string& mode = "constant",
                  const Operand& value = 0) {
  return Pad(paddings, mode, value)(x);
}

struct Concat : Primitive {
  explicit Concat(int64_t axis = 0) : Primitive("Concat", {{"axis", axis}}) {}
};
inline Tensor concat(const std::vector<Tensor>& parts, int64_t axis = 0, Location at = Location()) {
  return Concat(axis).apply(internal::operands_of(parts, at))[0];
}

struct Stack : Primitive {
  explicit Stack(int64_t axis = 0) : Primitive("Stack", {{"axis", axis}}) {}
};
inline Tensor stack(const std::vector<Tensor>& parts, int64_t axis = 0, Location at = Location()) {
  return Stack(axis).apply(internal::operands_of(parts, at))[0];
}

// These five give several tensors, through `apply`.
struct Split : Primitive {
  Split(int64_t axis, int64_t output_num)
      : Primitive("Split", {{"axis", axis}, {"output_num", output_num}}) {}
};
inline std::vector<Tensor> split(const Operand& x, int64_t output_num, int64_t axis = 0) {
  return Split(axis, output_num).apply({x});
}

struct SplitAt : Primitive {
  explicit SplitAt(const Shape& indices, int64_t axis = 0)
      : Primitive("SplitAt", {{"indices", indices}, {"axis", axis}}) {}
};
inline std::vector<Tensor> split_at(const Operand& x, const Shape& indices, int64_t axis = 0) {
  return SplitAt(indices, axis).apply({x});
}

struct SplitSizes : Primitive {
  explicit SplitSizes(const Shape& sizes, int64_t axis = 0)
      : Primitive("SplitSizes", {{"sizes", sizes}, {"axis", axis}}) {}
};
inline std::vector<Tensor> split_with_sizes(const Operand& x, const Shape& sizes,
                                            int64_t axis = 0) {
  return SplitSizes(sizes, axis).apply({x});
}

struct Chunk : Primitive {
  explicit Chunk(int64_t chunks, int64_t axis = 0)
      : Primitive("Chunk", {{"chunks", chunks}, {"axis", axis}}) {}
};
inline std::vector<Tensor> chunk(const Operand& x, int64_t chunks, int64_t axis = 0) {
  return Chunk(chunks, axis).apply({x});
}

struct Unstack : Primitive {
  explicit Unstack(int64_t axis = 0) : Primitive("Unstack", {{"axis", axis}}) {}
};
inline std::vector<Tensor> unstack(const Operand& x, int64_t axis = 0) {
  return Unstack(axis).apply({x});
}

struct Gather : Primitive {
  explicit Gather(int64_t axis = 0) : Primitive("Gather", {{"axis", axis}}) {}
};
inline Tensor gather(const Operand& table, const Operand& ids, int64_t axis = 0) {
  return Gather(axis)(table, ids);
}
inline Tensor embedding(const Operand& ids, const Operand& table) { return Gather()(table, ids); }

struct Take : Primitive {
  explicit Take(int64_t axis) : Primitive("Take", {{"axis", axis}}) {}
};
inline Tensor take(const Operand& x, const Operand& indices, int64_t axis) {
  return Take(axis)(x, indices);
}

struct GatherD : Primitive {
  explicit GatherD(int64_t axis) : Primitive("GatherD", {{"axis", axis}}) {}
};
inline Tensor gather_elements(const Operand& x, const Operand& index, int64_t axis) {
  return GatherD(axis)(x, index);
}

struct TakeAlongAxis : Primitive {
  explicit TakeAlongAxis(int64_t axis = -1) : Primitive("TakeAlongAxis", {{"axis", axis}}) {}
};
inline Tensor take_along_axis(const Operand& x, const Operand& indices, int64_t axis = -1) {
  return TakeAlongAxis(axis)(x, indices);
}

struct WrapIndices : Primitive {
  explicit WrapIndices(int64_t size) : Primitive("WrapIndices", {{"size", size}}) {}
};

struct OneHot : Primitive {
  explicit OneHot(int64_t num_classes) : Primitive("OneHot", {{"num_classes", num_classes}}) {}
};
inline Tensor one_hot(const Operand& ids, int64_t num_classes) { return OneHot(num_classes)(ids); }

}  // namespace shardwright::ops
