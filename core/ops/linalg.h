// Linear algebra on the last two dimensions, through LAPACKE or cuSOLVER. A matrix that is singular
// or indefinite makes the step throw an Error.
#pragma once

#include <array>
#include <vector>

#include "core/graph/primitive.h"
#include "core/ops/elementwise.h"

namespace shardwright::ops {

struct Getrf : Primitive {
  Getrf() : Primitive("Getrf") {}
};
struct Getrs : Primitive {
  Getrs() : Primitive("Getrs") {}
};
struct Getri : Primitive {
  Getri() : Primitive("Getri") {}
};
struct Potrf : Primitive {
  Potrf() : Primitive("Potrf") {}
};
struct Cholesky : Primitive {
  Cholesky() : Primitive("Cholesky") {}
};
struct Solve : Primitive {
  Solve() : Primitive("Solve") {}
};
struct Inv : Primitive {
  Inv() : Primitive("Inv") {}
};
struct TensorDot : Primitive {
  TensorDot(const std::vector<int64_t>& a_axes, const std::vector<int64_t>& b_axes)
      : Primitive("TensorDot", {{"a_axes", a_axes}, {"b_axes", b_axes}}) {}
};

}  // namespace shardwright::ops

// Pivots count from 0, as SciPy's do.
namespace shardwright::lapack {

inline std::vector<Tensor> getrf(const Operand& a) { return ops::Getrf().apply({a}); }
inline Tensor getrs(const Operand& lu, const Operand& pivots, const Operand& b) {
  return ops::Getrs()(lu, pivots, b);
}
inline Tensor getri(const Operand& lu, const Operand& pivots) { return ops::Getri()(lu, pivots); }
inline Tensor potrf(const Operand& a) { return ops::Potrf()(a); }

}  // namespace shardwright::lapack

namespace shardwright::linalg {

inline Tensor cholesky(const Operand& a) { return ops::Cholesky()(a); }
inline Tensor solve(const Operand& a, const Operand& b) { return ops::Solve()(a, b); }
inline Tensor inv(const Operand& a) { return ops::Inv()(a); }
inline Tensor tensordot(const Operand& a, const Operand& b, const std::vector<int64_t>& a_axes,
                        const std::vector<int64_t>& b_axes) {
  return ops::TensorDot(a_axes, b_axes)(a, b);
}

}  // namespace shardwright::linalg

// Matmuls of matrices that lie in blocks on a grid of ranks, which fill it row by row.
namespace shardwright::pblas {

using Grid = std::array<int64_t, 2>;

// a @ b. Each rank gathers its row of a's blocks and its column of b's, and holds a block of the
// result.
Tensor pgemm(const Tensor& a, const Tensor& b, Grid grid, Location at = Location());
// a @ x. Each row of ranks sums its blocks' products, and holds a part of the result.
Tensor pgemv(const Tensor& a, const Tensor& x, Grid grid, Location at = Location());

}  // namespace shardwright::pblas
