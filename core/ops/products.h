// Matmuls and attention.
#pragma once

#include <string>
#include <vector>

#include "core/graph/primitive.h"
#include "core/ops/elementwise.h"

namespace shardwright::ops {

struct MatMul : Primitive {
  explicit MatMul(bool transpose_a = false, bool transpose_b = false)
      : Primitive("MatMul", {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}) {}
};
inline Tensor matmul(const Operand& a, const Operand& b) { return MatMul()(a, b); }

struct BatchMatMul : Primitive {
  explicit BatchMatMul(bool transpose_a = false, bool transpose_b = false)
      : Primitive("BatchMatMul", {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}) {}
};
inline Tensor bmm(const Operand& a, const Operand& b) { return BatchMatMul()(a, b); }

struct Dense : Primitive {
  Dense() : Primitive("Dense") {}
};
inline Tensor linear(const Operand& x, const Operand& weight) { return Dense()(x, weight); }
inline Tensor linear(const Operand& x, const Operand& weight, const Operand& bias) {
  return Dense()(x, weight, bias);
}

struct Einsum : Primitive {
  explicit Einsum(const std::string& equation) : Primitive("Einsum", {{"equation", equation}}) {}
};
inline Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands,
                     Location at = Location()) {
  return Einsum(equation).apply(internal::operands_of(operands, at))[0];
}

struct Rotary : Primitive {
  Rotary() : Primitive("Rotary") {}
};
inline Tensor rotary(const Operand& x, const Operand& cos, const Operand& sin) {
  return Rotary()(x, cos, sin);
}

// Flash attention on [batch, seq, heads, size]. A `scale` of 0 means 1 / sqrt(size).
struct Attention : Primitive {
  explicit Attention(bool causal = false, double scale = 0)
      : Primitive("Attention", {{"causal", causal}, {"scale", scale}}) {}
};
inline Tensor attention(const Operand& q, const Operand& k, const Operand& v, bool causal = false,
                        double scale = 0) {
  return Attention(causal, scale)(q, k, v);
}

// Causal attention, where query t of a sample sees no key before starts[sample, t].
struct PackedAttention : Primitive {
  explicit PackedAttention(double scale = 0) : Primitive("PackedAttention", {{"scale", scale}}) {}
};
inline Tensor packed_attention(const Operand& q, const Operand& k, const Operand& v,
                               const Operand& starts, double scale = 0) {
  return PackedAttention(scale).apply({q, k, v, starts})[0];
}

// `apply` can give this op and the next a mask as a fourth input.
struct MaskedAttention : Primitive {
  explicit MaskedAttention(bool causal = false, double scale = 0, double dropout_p = 0)
      : Primitive("MaskedAttention",
                  {{"causal", causal}, {"scale", scale}, {"dropout_p", dropout_p}}) {}
};
inline Tensor attention(const Operand& q, const Operand& k, const Operand& v, const Tensor& mask,
                        bool causal = false, double scale = 0, double dropout_p = 0) {
  return MaskedAttention(causal, scale, dropout_p).apply({q, k, v, mask})[0];
}

// All that attention can be told. docs/ops.md explains each under MaskedAttention. An empty tensor
// is absent, as is a `window` or `softcap` of 0, and a side's window of -1.
struct AttentionOptions {
  bool causal = false;
  double scale = 0;
  double dropout_p = 0;
  int64_t window = 0;
  int64_t window_left = -1;
  int64_t window_right = -1;
  int64_t query_offset = 0;
  int64_t key_offset = 0;
  double softcap = 0;
  Tensor mask = {};
  Tensor bias = {};
  Tensor key_mask = {};
  Tensor documents = {};
  Tensor key_documents = {};
  Tensor starts = {};
  Tensor sinks = {};
};
Tensor attention(const Operand& q, const Operand& k, const Operand& v,
                 const AttentionOptions& options);

// PyTorch's attention, on [..., heads, seq, size].
struct ScaledDotProductAttention : Primitive {
  explicit ScaledDotProductAttention(double dropout_p = 0, bool causal = false, double scale = 0)
      : Primitive("ScaledDotProductAttention",
                  {{"dropout_p", dropout_p}, {"causal", causal}, {"scale", scale}}) {}
};
inline Tensor scaled_dot_product_attention(const Operand& q, const Operand& k, const Operand& v,
                                           double dropout_p = 0, bool causal = false,
                                           double scale = 0) {
  return ScaledDotProductAttention(dropout_p, causal, scale)(q, k, v);
}

}  // namespace shardwright::ops
