// Rotary position embeddings (RoPE), on [batch, seq, heads, size].
#include <fmt/format.h>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// On [batch, seq, heads, 2, size / 2], where the other element of a pair is one subscript away.
void rope_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  Exprs other = at;
  other[3] = body.integer(1) - at[3];
  const Exprs angle = {at[1], at[4]};
  const Expr straight = body.load(0, at);
  const Expr cos = body.load(1, angle);
  const Expr sign = (cast(at[3], cos.type()) * 2 + -1) * body.get<double>("direction");
  const Expr sin = body.load(2, angle) * sign;
  body.store(at, straight * cos + body.load(0, other) * sin, body.dtype(0));
}

Tensor apply_rope(const Tensor& x, const Tensor& cos, const Tensor& sin, double direction) {
  require_float("x", x.dtype());
  require_float("cos", cos.dtype());
  const Shape shape = x.shape();
  if (shape.size() != 4 || shape[3] % 2 != 0 || cos.shape() != Shape{shape[1], shape[3] / 2} ||
      sin.shape() != cos.shape()) {
    throw ValueError(
        fmt::format("x, cos and sin have shapes {}, {} and {}. x must be [batch, seq, heads, size] "
                    "with an even size, and the tables [seq, size / 2].",
                    to_string(shape), to_string(cos.shape()), to_string(sin.shape())));
  }
  const Tensor pairs = x.reshape({shape[0], shape[1], shape[2], 2, shape[3] / 2});
  return apply("Turn", {pairs, cos, sin}, {{"direction", direction}}).reshape(shape);
}

}  // namespace

void declare_rotary(OpList& op) {
  op("Turn").inputs({"x", "cos", "sin"}).body(rope_body);

  op("Rotary")
      .inputs({"x", "cos", "sin"})
      .batches(Batching::kBatchInFirst)
      .doc(
          "RoPE: rotates elements j and j + size / 2 of each head of x[batch, seq, heads, size]. "
          "The tables are [seq, size / 2], and get no gradient.")
      .function("rotary")
      .composite(
          [](const Tensors& x, const Attrs&) { return Tensors{apply_rope(x[0], x[1], x[2], 1)}; })
      .gradient([](const Backward& b) {
        return Tensors{apply_rope(b.dy(), b.inputs[1], b.inputs[2], -1), Tensor(), Tensor()};
      });
}

}  // namespace shardwright::internal
