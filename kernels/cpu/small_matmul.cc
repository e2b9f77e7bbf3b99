#include "kernels/cpu/small_matmul.h"

#include <algorithm>
#include <array>
#include <type_traits>

#ifdef __x86_64__
#define SHARDWRIGHT_AVX2 [[gnu::target("avx2,fma")]]
#else
#define SHARDWRIGHT_AVX2
#endif

namespace shardwright::internal {
namespace {

constexpr int64_t kLanes = 8;
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// A tile of c takes 12 of AVX2's 16 registers, and a panel of b half of the first-level cache.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int64_t kPanelRows = 256;

// It may lie at any address of a matrix.
struct [[gnu::packed, gnu::may_alias]] TileRow {
  Vector left;
  Vector right;
};

struct alignas(sizeof(TileRow)) Panel {
  std::array<TileRow, kPanelRows> rows;
  int64_t depth;
};

template <int kRows>
SHARDWRIGHT_AVX2 void multiply_tile(const Matrix<float>& a, const Panel& b, const Matrix<float>& c,
                                    bool accumulate, float scale) {
  std::array<TileRow, kRows> sums{};
  for (int64_t k = 0; k < b.depth; ++k) {
#pragma GCC unroll kTileRows
    for (int i = 0; i < kRows; ++i) {
      const float factor = a.row(i)[k * a.column_stride];
      sums[i].left += factor * b.rows[k].left;
      sums[i].right += factor * b.rows[k].right;
    }
  }
#pragma GCC unroll kTileRows
  for (int i = 0; i < kRows; ++i) {
    auto& row = *reinterpret_cast<TileRow*>(c.row(i));
    row.left = scale * sums[i].left + (accumulate ? row.left : Vector{});
    row.right = scale * sums[i].right + (accumulate ? row.right : Vector{});
  }
}

bool has_avx2_alone() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         !__builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

}  // namespace

SHARDWRIGHT_AVX2 void multiply_in_registers(MatmulSize size, Matrix<float> a, Matrix<float> b,
                                            Matrix<float> c, bool accumulate, float scale) {
  const int64_t tiled = size.k == 0 ? 0 : size.n / kTileColumns * kTileColumns;
  Panel panel;
  for (int64_t k = 0; k < size.k; k += kPanelRows) {
    panel.depth = std::min(size.k - k, kPanelRows);
    const bool adds = accumulate || k > 0;
    for (int64_t j = 0; j < tiled; j += kTileColumns) {
      for (int64_t t = 0; t < panel.depth; ++t) {
        const auto& row = *reinterpret_cast<const TileRow*>(b.row(k + t) + j);
        panel.rows[t].left = row.left;
        panel.rows[t].right = row.right;
      }
      // The last eight rows go as two fours, since fewer would wait for their own sums.
      int64_t i = 0;
      for (; size.m - i >= kTileRows && size.m - i != 8; i += kTileRows)
        multiply_tile<kTileRows>(a.from(i, k), panel, c.from(i, j), adds, scale);
      for (; size.m - i >= 4; i += 4)
        multiply_tile<4>(a.from(i, k), panel, c.from(i, j), adds, scale);
      for (; i < size.m; ++i) multiply_tile<1>(a.from(i, k), panel, c.from(i, j), adds, scale);
    }
  }
  if (tiled < size.n) {
    multiply<float>({size.m, size.n - tiled, size.k}, a, b.from(0, tiled), c.from(0, tiled),
                    accumulate, scale);
  }
}

template <typename T>
void multiply_small(MatmulSize size, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool accumulate,
                    T scale) {
  if constexpr (std::is_same_v<T, float>) {
    if (has_avx2_alone()) return multiply_in_registers(size, a, b, c, accumulate, scale);
  }
  multiply(size, a, b, c, accumulate, scale);
}

template void multiply_small(MatmulSize, Matrix<float>, Matrix<float>, Matrix<float>, bool, float);
template void multiply_small(MatmulSize, Matrix<double>, Matrix<double>, Matrix<double>, bool,
                             double);

}  // namespace shardwright::internal
