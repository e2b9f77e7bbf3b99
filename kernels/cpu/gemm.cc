// Goto's method, in three levels:
//
// - A block of b, of up to 384 x 256 floats, is packed into panels as wide as a tile. It stays in
//   the second-level cache while all of a's rows pass.
// - A tile's rows of a stay in the first-level cache while the block's panels pass. They are read
//   where they lie, unless that would miss the cache; then a strip of them is transposed first.
// - The micro-kernel holds a tile of c in registers. Meanwhile it prefetches that tile, and a share
//   of the next strip of a and of the next block of b.
//
// The sums are split only along k, at places that depend on k alone. So an element's bits do not
// depend on how c is divided among threads.
#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/base/types.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace {

using codegen::divide_up;

constexpr int64_t kBlockDepth = 384;
constexpr int64_t kBlockRowBytes = 1024;
constexpr int64_t kStripRows = 48;
constexpr int64_t kShallow = 32;

// Whether a tile can read a in place. Columns that are a multiple of 512 bytes apart fall into a
// few sets of the cache, and those that are far apart each take a page.
template <typename T>
bool is_read_in_place(const Matrix<T>& a) {
  const int64_t bytes = a.column_stride * sizeof(T);
  return bytes % 512 != 0 && bytes < 2048;
}

template <typename T>
struct alignas(simd::kWidestVector) PackedOperands {
  static constexpr int64_t kBlockColumns = kBlockRowBytes / sizeof(T);
  // The extra cache line keeps the rows out of each other's cache sets.
  static constexpr int64_t kStripPitch = kBlockDepth + simd::kWidestVector / sizeof(T);

  static PackedOperands& of_this_thread() {
    thread_local const auto own = std::make_unique<PackedOperands>();
    return *own;
  }

  std::array<T, kBlockDepth * kBlockColumns> block;
  std::array<T, kStripRows * kStripPitch> strip;
  std::array<T, kStripRows * simd::kWidestVector> ragged_panel;
};

template <typename T>
simd::Prefetch memory_of(const Matrix<T>& matrix, Range rows, Range columns) {
  if (rows.size() == 0 || columns.size() == 0) return {};
  const bool by_rows = matrix.column_stride == 1;
  return {reinterpret_cast<const std::byte*>(matrix.from(rows.begin, columns.begin).data),
          (by_rows ? matrix.row_stride : matrix.column_stride) * int64_t{sizeof(T)},
          (by_rows ? rows : columns).size(),
          divide_up((by_rows ? columns : rows).size() * sizeof(T), simd::kWidestVector)};
}

// Some memory, handed out in equal shares.
class PrefetchShares {
 public:
  PrefetchShares() = default;
  PrefetchShares(const simd::Prefetch& all, int64_t shares)
      : rest_(all), rows_a_share_(divide_up(all.rows, shares)) {}

  simd::Prefetch next() {
    simd::Prefetch share = rest_;
    share.rows = std::min(rest_.rows, rows_a_share_);
    rest_.rows -= share.rows;
    if (rest_.rows > 0) rest_.start += share.rows * rest_.row_bytes;
    return share;
  }

 private:
  simd::Prefetch rest_;
  int64_t rows_a_share_ = 0;
};

template <typename T>
class BlockedGemm {
  using Packed = PackedOperands<T>;

 public:
  BlockedGemm(const simd::Kernels<T>& kernels, MatmulSize size, Matrix<T> a, Matrix<T> b,
              Matrix<T> addend, Matrix<T> c)
      : kernels_(kernels), size_(size), a_(a), b_(b), addend_(addend), c_(c) {}

  void run() {
    // The blocks are about equal, so that the last is not a sliver.
    const int64_t depth =
        simd::round_up(divide_up(size_.k, divide_up(size_.k, kBlockDepth)), kernels_.lanes);
    const int64_t width = simd::round_up(
        divide_up(size_.n, divide_up(size_.n, Packed::kBlockColumns)), kernels_.tile_columns);
    const auto depth_from = [&](int64_t k) { return Range{k, std::min(k + depth, size_.k)}; };
    const auto columns_from = [&](int64_t j) { return Range{j, std::min(j + width, size_.n)}; };
    for (columns_ = columns_from(0); columns_.size() > 0; columns_ = columns_from(columns_.end)) {
      panels_ = divide_up(columns_.size(), kernels_.tile_columns);
      for (depth_ = depth_from(0); depth_.size() > 0; depth_ = depth_from(depth_.end)) {
        const bool is_last = depth_.end == size_.k;
        next_depth_ = depth_from(is_last ? 0 : depth_.end);
        next_block_ = {memory_of(b_, next_depth_, is_last ? columns_from(columns_.end) : columns_),
                       panels_ * divide_up(size_.m, kernels_.tile_rows)};
        pack_block();
        for (int64_t i = 0; i < size_.m; i += kStripRows)
          multiply_strip({i, std::min(i + kStripRows, size_.m)});
      }
    }
  }

 private:
  Range columns_of(int64_t panel) const {
    const int64_t begin = columns_.begin + panel * kernels_.tile_columns;
    return {begin, std::min(begin + kernels_.tile_columns, columns_.end)};
  }
  Matrix<T> packed_panel(int64_t panel) const {
    return {packed_.block.data() + panel * depth_.size() * kernels_.tile_columns,
            kernels_.tile_columns};
  }

  void pack_block() const {
    if (b_.column_stride != 1) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const Range columns = columns_of(panel);
        const Matrix<T> to = packed_panel(panel);
        if (columns.size() % kernels_.lanes != 0) std::fill(to.data, to.row(depth_.size()), T{0});
        kernels_.transpose(columns.size(), depth_.size(),
                           b_.from(depth_.begin, columns.begin).transposed(), to, 1);
      }
      return;
    }
    // A few rows go to all the panels at a time, so that b is read nearly in order.
    constexpr int64_t kRows = 8;
    for (int64_t k = 0; k < depth_.size(); k += kRows) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const Range columns = columns_of(panel);
        kernels_.pack(std::min(kRows, depth_.size() - k), columns.size(),
                      b_.from(depth_.begin + k, columns.begin), packed_panel(panel).from(k), 1);
      }
    }
  }

  void multiply_strip(Range rows) {
    Matrix<T> a = a_.from(rows.begin, depth_.begin);
    if (!is_read_in_place(a_)) {
      const Matrix<T> by_rows{packed_.strip.data(), Packed::kStripPitch};
      kernels_.transpose(depth_.size(), rows.size(), a.transposed(), by_rows, 1);
      a = by_rows;
    }
    // Tiles go row by row. The rows that are left over go a panel at a time, as does a block that
    // is too shallow to repay a call for each tile.
    const int64_t tiled =
        depth_.size() < kShallow ? 0 : rows.size() / kernels_.tile_rows * kernels_.tile_rows;
    if (tiled > 0) multiply_tiles({rows.begin, rows.begin + tiled}, a);
    for (int64_t panel = 0; tiled < rows.size() && panel < panels_; ++panel)
      multiply_part({rows.begin + tiled, rows.end}, panel, a.from(tiled), kernels_.multiply);
  }

  void multiply_tiles(Range rows, const Matrix<T>& a) {
    const bool is_last = rows.begin + kStripRows >= size_.m;
    const int64_t next = is_last ? 0 : rows.end;
    PrefetchShares next_strip(
        memory_of(a_, {next, std::min(next + kStripRows, size_.m)}, is_last ? next_depth_ : depth_),
        panels_ * rows.size() / kernels_.tile_rows);
    for (int64_t i = rows.begin; i < rows.end; i += kernels_.tile_rows) {
      const Range tile{i, i + kernels_.tile_rows};
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const simd::Prefetches prefetches = {memory_of(c_, tile, columns_of(panel)),
                                             next_strip.next(), next_block_.next()};
        multiply_part(tile, panel, a.from(i - rows.begin), [&](const auto&... operands) {
          kernels_.multiply_tile(operands..., prefetches);
        });
      }
    }
  }

  template <typename Multiply>
  void multiply_part(Range rows, int64_t panel, const Matrix<T>& a,
                     const Multiply& multiply) const {
    const Range columns = columns_of(panel);
    // The lanes are a power of two.
    const MatmulSize size{rows.size(), (columns.size() + kernels_.lanes - 1) & -kernels_.lanes,
                          depth_.size()};
    const Matrix<T> c = c_.from(rows.begin, columns.begin);
    Matrix<T> addend = depth_.begin == 0 ? addend_ : c_;
    if (addend.data != nullptr) addend = addend.from(rows.begin, columns.begin);
    if (size.n == columns.size()) return multiply(size, a, packed_panel(panel), addend, c);
    // Rows that end within a vector are computed in a copy.
    const Matrix<T> copy{packed_.ragged_panel.data(), size.n};
    if (addend.data != nullptr) kernels_.pack(size.m, columns.size(), addend, copy, 1);
    multiply(size, a, packed_panel(panel), addend.data == nullptr ? addend : copy, copy);
    kernels_.unpack(size.m, columns.size(), copy, c);
  }

  const simd::Kernels<T>& kernels_;
  MatmulSize size_;
  Matrix<T> a_;
  Matrix<T> b_;
  Matrix<T> addend_;
  Matrix<T> c_;
  Packed& packed_ = Packed::of_this_thread();

  // The block of b that is packed.
  Range depth_;
  Range columns_;
  int64_t panels_ = 0;
  Range next_depth_;
  PrefetchShares next_block_;
};

}  // namespace

template <typename T>
void gemm(const simd::Kernels<T>& kernels, MatmulSize size, Matrix<T> a, Matrix<T> b,
          Matrix<T> addend, Matrix<T> c) {
  const bool is_packed_panel = b.column_stride == 1 && b.row_stride <= kernels.tile_columns &&
                               size.n <= kernels.tile_columns && size.n % kernels.lanes == 0 &&
                               size.k <= kBlockDepth;
  if (is_packed_panel && is_read_in_place(a)) return kernels.multiply(size, a, b, addend, c);
  BlockedGemm<T>(kernels, size, a, b, addend, c).run();
}

template void gemm(const simd::Kernels<float>&, MatmulSize, Matrix<float>, Matrix<float>,
                   Matrix<float>, Matrix<float>);
template void gemm(const simd::Kernels<double>&, MatmulSize, Matrix<double>, Matrix<double>,
                   Matrix<double>, Matrix<double>);

}  // namespace shardwright::internal
