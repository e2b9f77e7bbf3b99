// Matmuls on a grid of ranks. They only write marks, from which the planner makes the collectives.
#include <fmt/format.h>

#include "core/ops/families.h"

namespace shardwright::pblas {
namespace {

Layout layout_of(const char* function, const Tensor& a, const Tensor& b, int ndim, Grid grid,
                 Location at) {
  if (a.ndim() != 2 || b.ndim() != ndim || grid[0] < 1 || grid[1] < 1) {
    throw ValueError(fmt::format(
        "{}{} takes a matrix, a {} and a grid of at least 1 x 1, not {}, {} and {} x {}",
        internal::describe(at), function, ndim == 2 ? "matrix" : "vector", to_string(a.shape()),
        to_string(b.shape()), grid[0], grid[1]));
  }
  return {{grid[0], grid[1]}, {"row", "column"}};
}

}  // namespace

Tensor pgemm(const Tensor& a, const Tensor& b, Grid grid, Location at) {
  const Layout layout = layout_of("pgemm", a, b, 2, grid, at);
  const Primitive in_blocks = ops::Identity().shard({layout({"row", "column"})});
  const Tensor left = in_blocks(Operand(a, at));
  const Tensor right = in_blocks(Operand(b, at));
  return ops::MatMul().shard({layout({"row", "None"}), layout({"None", "column"})})(
      Operand(left, at), right);
}

Tensor pgemv(const Tensor& a, const Tensor& x, Grid grid, Location at) {
  const Layout layout = layout_of("pgemv", a, x, 1, grid, at);
  return ops::MatMul().shard({layout({"row", "column"}), layout({"column"})})(Operand(a, at), x);
}

}  // namespace shardwright::pblas
