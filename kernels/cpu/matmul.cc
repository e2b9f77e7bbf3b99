// A matmul as a few tiles for each thread, and each tile as one call of `multiply`.
#include <array>
#include <bit>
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

// Split-K. Where the result is small beside the operands, as in the gradient of a narrow layer's
// weights, every tile would read nearly all of them. So the sums are split into parts instead,
// whose results together have at most a 32nd as many elements as the operands.
int64_t inner_parts(const Shape& result, int64_t k) {
  constexpr int64_t kMostParts = 16;
  constexpr int64_t kShortestPart = 1024;
  const int64_t affordable = (result[1] + result[2]) * k / (32 * result[1] * result[2]);
  const int64_t parts = std::min({kMostParts, affordable, k / kShortestPart});
  return result[0] > 1 || parts < 2 ? 1 : std::bit_floor(static_cast<uint64_t>(parts));
}

template <typename T>
class CpuMatMul : public Kernel {
 public:
  CpuMatMul(const Call& call, CpuContext& context)
      : call_(call),
        context_(context),
        accumulate_(has_flag(call, "accumulate")),
        shape_(call.outputs[0].shape),
        inner_(call.inputs[0].shape[2]),
        parts_(inner_parts(shape_, inner_)) {
    const int64_t threads =
        context.threads_for(element_count(shape_) * inner_ / kMultiplicationsAnOperation);
    tiles_ = tiles_of(shape_, (threads + parts_ - 1) / parts_);
    context.reserve_scratch((parts_ - 1) * element_count(shape_) * sizeof(T));
  }

  void launch(const Operands& operands) override {
    context_.pool.run(std::ssize(tiles_) * parts_, [&](int64_t task, int) {
      const OutputTile& tile = tiles_[task / parts_];
      for (int64_t batch = tile.batches.begin; batch < tile.batches.end; ++batch)
        run_tile(operands, batch, task % parts_, tile.rows, tile.columns);
    });
    for (int64_t part = 1; part < parts_; ++part) {
      const Matrix<T> sums = result_of(operands, 0, 0);
      const Matrix<T> terms = result_of(operands, 0, part);
      for (int64_t i = 0; i < shape_[1]; ++i) {
        std::transform(sums.row(i), sums.row(i) + shape_[2], terms.row(i), sums.row(i),
                       std::plus<>());
      }
    }
  }

 private:
  static Matrix<T> matrix(std::byte* data, const View& view, int64_t batch) {
    return {reinterpret_cast<T*>(data) + batch * view.strides[0], view.strides[1], view.strides[2]};
  }

  // The first part goes to the output, and the others to the first thread's scratch memory.
  Matrix<T> result_of(const Operands& operands, int64_t batch, int64_t part) const {
    if (part == 0) return matrix(operands.outputs[0], call_.outputs[0], batch);
    return {reinterpret_cast<T*>(context_.scratch[0].data()) + (part - 1) * element_count(shape_),
            shape_[2]};
  }

  void run_tile(const Operands& operands, int64_t batch, int64_t part, Range rows,
                Range columns) const {
    const Range inner = part_of(inner_, parts_, part);
    const bool biased = operands.inputs.size() > 2 && part == 0;
    multiply<T>({rows.size(), columns.size(), inner.size()},
                matrix(operands.inputs[0], call_.inputs[0], batch).from(rows.begin, inner.begin),
                matrix(operands.inputs[1], call_.inputs[1], batch).from(inner.begin, columns.begin),
                result_of(operands, batch, part).from(rows.begin, columns.begin),
                accumulate_ && part == 0,
                biased ? reinterpret_cast<T*>(operands.inputs[2]) + columns.begin : nullptr);
  }

  const Call& call_;
  CpuContext& context_;
  bool accumulate_;
  Shape shape_;
  int64_t inner_;
  int64_t parts_;
  std::vector<OutputTile> tiles_;
};

}  // namespace

CpuKernelEntry cpu_matmul() { return {CallKind::kMatMul, make_float_kernel<CpuMatMul>}; }

}  // namespace shardwright::internal
