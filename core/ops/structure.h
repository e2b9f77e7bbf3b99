// The ops that move elements or multiply matrices: shapes, slices, look-ups, products, attention.
#pragma once

#include <string>
#include <vector>

#include "core/primitive.h"

namespace shardwright::ops {

struct Identity : Primitive {
  Identity() : Primitive("Identity") {}
};
inline Tensor identity(const Operand& x) { return Identity()(x); }

struct Reshape : Primitive {
  explicit Reshape(const Shape& shape) : Primitive("Reshape", {{"shape", shape}}) {}
};
inline Tensor reshape(const Operand& x, const Shape& shape) { return Reshape(shape)(x); }

struct Transpose : Primitive {
  explicit Transpose(const std::vector<int64_t>& order = {})
      : Primitive("Transpose", {{"order", order}}) {}
};
inline Tensor transpose(const Operand& x, const std::vector<int64_t>& order = {}) {
  return Transpose(order)(x);
}

struct BroadcastTo : Primitive {
  explicit BroadcastTo(const Shape& shape) : Primitive("BroadcastTo", {{"shape", shape}}) {}
};
inline Tensor broadcast_to(const Operand& x, const Shape& shape) { return BroadcastTo(shape)(x); }

// `length` elements along `axis`, from `start` on.
struct Narrow : Primitive {
  Narrow(int64_t axis, int64_t start, int64_t length)
      : Primitive("Narrow", {{"axis", axis}, {"start", start}, {"length", length}}) {}
};
inline Tensor narrow(const Operand& x, int64_t axis, int64_t start, int64_t length) {
  return Narrow(axis, start, length)(x);
}

// `output_num` equal parts along `axis`; `apply` gives them all.
struct Split : Primitive {
  Split(int64_t axis, int64_t output_num)
      : Primitive("Split", {{"axis", axis}, {"output_num", output_num}}) {}
};
inline std::vector<Tensor> split(const Operand& x, int64_t sections, int64_t axis = 0) {
  return Split(axis, sections).apply({x});
}

struct Concat : Primitive {
  explicit Concat(int64_t axis = 0) : Primitive("Concat", {{"axis", axis}}) {}
};
inline Tensor concat(const std::vector<Tensor>& parts, int64_t axis = 0, Location at = Location()) {
  std::vector<Operand> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.emplace_back(part, at);
  return Concat(axis).apply(inputs)[0];
}

// As NumPy's matmul: leading dimensions broadcast. A transpose swaps an input's last two.
struct MatMul : Primitive {
  explicit MatMul(bool transpose_a = false, bool transpose_b = false)
      : Primitive("MatMul", {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}) {}
};
inline Tensor matmul(const Operand& a, const Operand& b) { return MatMul()(a, b); }

// (table, ids): the slices of `table` along `axis` that `ids` name.
struct Gather : Primitive {
  explicit Gather(int64_t axis = 0) : Primitive("Gather", {{"axis", axis}}) {}
};
inline Tensor embedding(const Operand& ids, const Operand& table) { return Gather()(table, ids); }

// (x[batch, seq, heads, size], cos[seq, size / 2], sin[seq, size / 2]): turns the pair of elements
// j and j + size / 2 of each head. The tables get no gradient.
struct Rotary : Primitive {
  Rotary() : Primitive("Rotary") {}
};
inline Tensor rotary(const Operand& x, const Operand& cos, const Operand& sin) {
  return Rotary()(x, cos, sin);
}

// (q[batch, seq, heads, size], k and v [batch, keys, kv_heads, size]) -> q's shape. `kv_heads`
// divides `heads`. A `scale` of 0 means 1 / sqrt(size).
struct Attention : Primitive {
  explicit Attention(bool causal = false, double scale = 0)
      : Primitive("Attention", {{"causal", causal}, {"scale", scale}}) {}
};
inline Tensor attention(const Operand& q, const Operand& k, const Operand& v, bool causal = false,
                        double scale = 0) {
  return Attention(causal, scale)(q, k, v);
}

}  // namespace shardwright::ops
