// A matrix product as one tile for each thread, and each tile as one call to BLAS.
#include <functional>
#include <numeric>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/library.h"

namespace shardwright::internal {
namespace {

// BLAS does about this many multiplications in the time of one simple operation.
constexpr int64_t kProductsAnOperation = 16;

struct Grid {
  int64_t rows = 1;
  int64_t columns = 1;
};

// Each tile packs its own rows of a and columns of b, so the best grid has the squarest tiles.
Grid squarest_grid(int64_t m, int64_t n, int64_t tiles) {
  const auto packed = [&](const Grid& grid) { return grid.columns * m + grid.rows * n; };
  Grid best{tiles, 1};
  for (int64_t rows = tiles - 1; rows >= 1; --rows) {
    const Grid grid{rows, tiles / rows};
    if (tiles % rows == 0 && packed(grid) < packed(best)) best = grid;
  }
  return {std::min(best.rows, m), std::min(best.columns, n)};
}

template <typename T>
class MatMul : public Kernel {
 public:
  MatMul(const Call& call, CpuContext& context)
      : call_(call), pool_(context.pool), accumulate_(has_flag(call, "accumulate")) {
    const Shape& shape = call.outputs[0].shape;
    size_ = {shape[1], shape[2], call.inputs[0].shape[2]};
    tasks_ = context.threads_for(element_count(shape) * size_.k / kProductsAnOperation);
    grid_ = squarest_grid(size_.m, size_.n, tasks_ / std::gcd(tasks_, shape[0]));
    tiles_ = shape[0] * grid_.rows * grid_.columns;
  }

  void launch(const Operands& operands) override {
    pool_.run(tasks_, [&](int64_t task, int) {
      const Range tiles = part_of(tiles_, tasks_, task);
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) run_tile(operands, tile);
    });
  }

 private:
  void run_tile(const Operands& operands, int64_t tile) const {
    const int64_t batch = tile / grid_.columns / grid_.rows;
    const Range rows = part_of(size_.m, grid_.rows, tile / grid_.columns % grid_.rows);
    const Range columns = part_of(size_.n, grid_.columns, tile % grid_.columns);
    const auto matrix = [&](std::byte* data, const View& view) {
      return Matrix<T>{reinterpret_cast<T*>(data) + batch * view.strides[0], view.strides[1],
                       view.strides[2]};
    };
    const Matrix<T> a = matrix(operands.inputs[0], call_.inputs[0]).from(rows.begin);
    const Matrix<T> b = matrix(operands.inputs[1], call_.inputs[1]).from(0, columns.begin);
    const Matrix<T> c =
        matrix(operands.outputs[0], call_.outputs[0]).from(rows.begin, columns.begin);

    // Starting from the bias takes the place of the pass in which BLAS would clear c.
    const bool biased = operands.inputs.size() > 2;
    for (int64_t i = 0; biased && i < rows.size(); ++i) {
      const T* bias = reinterpret_cast<const T*>(operands.inputs[2]) + columns.begin;
      if (accumulate_) {
        std::transform(bias, bias + columns.size(), c.row(i), c.row(i), std::plus<>());
      } else {
        std::copy_n(bias, columns.size(), c.row(i));
      }
    }
    multiply<T>({rows.size(), columns.size(), size_.k}, a, b, c, accumulate_ || biased);
  }

  const Call& call_;
  ThreadPool& pool_;
  bool accumulate_;
  ProductSize size_;
  Grid grid_;
  int64_t tasks_ = 0;
  int64_t tiles_ = 0;
};

}  // namespace

std::shared_ptr<Kernel> make_cpu_matmul(const Call& call, CpuContext& context) {
  return make_float_kernel<MatMul>(call, context);
}

}  // namespace shardwright::internal
