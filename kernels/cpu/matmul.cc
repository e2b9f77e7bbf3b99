// A matmul as a few tiles for each thread, and each tile as one call to BLAS.
#include <array>
#include <functional>
#include <numeric>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/library.h"

namespace shardwright::internal {
namespace {

// BLAS does about this many multiplications in the time of one simple operation.
constexpr int64_t kMultiplicationsAnOperation = 16;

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

struct OutputTile {
  Range batches;
  Range rows;
  Range columns;
};

// Cores run at different speeds, as when other work shares one. So each thread's tile is split
// again, along its longer side, and the small pieces come last, for whichever threads are then
// free.
std::vector<OutputTile> in_falling_sizes(const std::vector<OutputTile>& tiles) {
  constexpr int64_t kWorthSplitting = 384;
  constexpr int64_t kVector = 16;
  constexpr std::array<int64_t, 4> kEighths = {0, 5, 7, 8};
  std::vector<OutputTile> pieces;
  for (size_t round = 0; round + 1 < kEighths.size(); ++round) {
    for (OutputTile tile : tiles) {
      Range& side = tile.rows.size() >= tile.columns.size() ? tile.rows : tile.columns;
      const auto end_of = [&](int64_t eighths) {
        return side.end - side.size() * (8 - eighths) / 8 / kVector * kVector;
      };
      if (side.size() >= kWorthSplitting) {
        side = {round == 0 ? side.begin : end_of(kEighths[round]), end_of(kEighths[round + 1])};
      } else if (round > 0) {
        continue;
      }
      pieces.push_back(tile);
    }
  }
  return pieces;
}

std::vector<OutputTile> tiles_of(const Shape& shape, int64_t threads) {
  const int64_t runs = std::gcd(threads, shape[0]);
  const Grid grid = squarest_grid(shape[1], shape[2], threads / runs);
  std::vector<OutputTile> tiles;
  for (int64_t i = 0; i < runs * grid.rows * grid.columns; ++i) {
    tiles.push_back({part_of(shape[0], runs, i / grid.columns / grid.rows),
                     part_of(shape[1], grid.rows, i / grid.columns % grid.rows),
                     part_of(shape[2], grid.columns, i % grid.columns)});
  }
  return threads > 1 ? in_falling_sizes(tiles) : tiles;
}

template <typename T>
class CpuMatMul : public Kernel {
 public:
  CpuMatMul(const Call& call, CpuContext& context)
      : call_(call), pool_(context.pool), accumulate_(has_flag(call, "accumulate")) {
    const Shape& shape = call.outputs[0].shape;
    const int64_t multiplications = element_count(shape) * call.inputs[0].shape[2];
    tiles_ = tiles_of(shape, context.threads_for(multiplications / kMultiplicationsAnOperation));
  }

  void launch(const Operands& operands) override {
    pool_.run(std::ssize(tiles_), [&](int64_t task, int) {
      const OutputTile& tile = tiles_[task];
      for (int64_t batch = tile.batches.begin; batch < tile.batches.end; ++batch)
        run_tile(operands, batch, tile.rows, tile.columns);
    });
  }

 private:
  void run_tile(const Operands& operands, int64_t batch, Range rows, Range columns) const {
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
    multiply<T>({rows.size(), columns.size(), call_.inputs[0].shape[2]}, a, b, c,
                accumulate_ || biased);
  }

  const Call& call_;
  ThreadPool& pool_;
  bool accumulate_;
  std::vector<OutputTile> tiles_;
};

}  // namespace

CpuKernelEntry cpu_matmul() { return {CallKind::kMatMul, make_float_kernel<CpuMatMul>}; }

}  // namespace shardwright::internal
