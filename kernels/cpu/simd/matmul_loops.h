// A matmul's micro-kernel, and the copies that lay out its operands.
//
// The micro-kernel keeps a tile of the result in registers. For each step along the inner dimension
// it loads a few vectors of b, and multiplies them by one broadcast number of a for each row. So a
// may have any strides, and need not be packed.
#pragma once

#include "kernels/cpu/simd/vectors.h"

namespace shardwright::internal::simd {

template <typename Isa, typename T>
class MatmulLoops {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;
  static constexpr int64_t kLanes = V::kLanes;

 public:
  // The sums of the largest tile take three quarters of the registers.
  static constexpr int kTileRows = 6;
  static constexpr int kTileVectors = Isa::kRegisters / 8;

  static void multiply(const MatmulSize& size, const Matrix<T>& a, const Matrix<T>& b,
                       const Matrix<T>& addend, const Matrix<T>& c) {
    multiply_columns<kTileVectors>({size, a, b, addend, c}, 0);
  }

  template <int kVectors = kTileVectors>
  static void multiply_tile(const MatmulSize& size, const Matrix<T>& a, const Matrix<T>& b,
                            const Matrix<T>& addend, const Matrix<T>& c,
                            const Prefetches& prefetches) {
    if constexpr (kVectors > 1) {
      if (size.n < kVectors * kLanes)
        return multiply_tile<kVectors - 1>(size, a, b, addend, c, prefetches);
    }
    Tile<kTileRows, kVectors> tile{a, b};
    int64_t depth = size.k;
    for (const Prefetch& ahead : prefetches) {
      const std::byte* row = ahead.start;
      for (int64_t i = ahead.rows; i > 0 && depth >= 2 * ahead.lines; --i, row += ahead.row_bytes) {
        for (int64_t line = 0; line < ahead.lines; ++line) {
          __builtin_prefetch(row + line * kWidestVector, /*write=*/0, /*second-level cache=*/2);
          tile.step();
          tile.step();
        }
        depth -= 2 * ahead.lines;
      }
    }
    for (; depth > 0; --depth) tile.step();
    tile.store(addend, c);
  }

  static void pack(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to,
                   T scale) {
    for (int64_t i = 0; columns % kLanes != 0 && i < rows; ++i)
      V::store(to.row(i) + columns / kLanes * kLanes, Vector{});
    copy(rows, columns, from, to, scale);
  }

  static void unpack(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to) {
    copy(rows, columns, from, to, 1);
  }

  static void transpose(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to,
                        T scale) {
    if (rows < kLanes || columns < kLanes) {
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) to.row(j)[i] = scale * from.row(i)[j];
      }
      return;
    }
    // The last square in each direction overlaps the one before, so that all are whole.
    for (int64_t row = 0; row < rows; row += kLanes) {
      const int64_t i = row + kLanes > rows ? rows - kLanes : row;
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int64_t j = column + kLanes > columns ? columns - kLanes : column;
        transpose_square(from.row(i) + j, from.row_stride, to.row(j) + i, to.row_stride, scale);
      }
    }
  }

 private:
  template <int kRows, int kVectors>
  struct Tile {
    // Adds the product of a's first column and b's first row, and moves on to the next.
    [[gnu::always_inline]] void step() {
      Vector right[kVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) right[j] = V::load(b.data + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const T left = *a.row(i);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) sums[i][j] += left * right[j];
      }
      a.data += a.column_stride;
      b.data += b.row_stride;
    }

    [[gnu::always_inline]] void store(const Matrix<T> addend, const Matrix<T> c) {
      if (addend.data != nullptr) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j) sums[i][j] += V::load(addend.row(i) + j * kLanes);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) V::store(c.row(i) + j * kLanes, sums[i][j]);
      }
    }

    Matrix<T> a;
    Matrix<T> b;
    Vector sums[kRows][kVectors] = {};
  };

  struct Product {
    const MatmulSize& size;
    const Matrix<T>& a;
    const Matrix<T>& b;
    const Matrix<T>& addend;
    const Matrix<T>& c;
  };

  // The columns from `j` on, in strips of kVectors vectors and then in narrower ones.
  template <int kVectors>
  static void multiply_columns(const Product& product, int64_t j) {
    constexpr int kRows = kVectors < kTileVectors ? 8 : kTileRows;
    const int64_t m = product.size.m;
    for (; j + kVectors * kLanes <= product.size.n; j += kVectors * kLanes) {
      // Where tiles have six rows, the last eight go as two fours: fewer would wait for their sums.
      int64_t i = 0;
      for (; m - i >= kRows && m - i != kRows + 2; i += kRows)
        multiply_at<kRows, kVectors>(product, i, j);
      for (; m - i >= 4; i += 4) multiply_at<4, kVectors>(product, i, j);
      for (; m - i >= 2; i += 2) multiply_at<2, kVectors>(product, i, j);
      if (i < m) multiply_at<1, kVectors>(product, i, j);
    }
    if constexpr (kVectors > 1) {
      if (j < product.size.n) multiply_columns<kVectors / 2>(product, j);
    }
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void multiply_at(const Product& product, int64_t i, int64_t j) {
    Tile<kRows, kVectors> tile{product.a.from(i), product.b.from(0, j)};
    for (int64_t k = product.size.k; k > 0; --k) tile.step();
    tile.store(product.addend.data == nullptr ? Matrix<T>{} : product.addend.from(i, j),
               product.c.from(i, j));
  }

  // A row's last vector overlaps the one before, so that all are whole.
  static void copy(int64_t rows, int64_t columns, const Matrix<T> from, const Matrix<T> to,
                   T scale) {
    const int64_t last = columns - kLanes;
    for (int64_t i = 0; i < rows; ++i) {
      const T* source = from.row(i);
      T* target = to.row(i);
      if (last < 0) {
        for (int64_t j = 0; j < columns; ++j) target[j] = scale * source[j];
        continue;
      }
      for (int64_t j = 0; j < last; j += kLanes) V::store(target + j, scale * V::load(source + j));
      V::store(target + last, scale * V::load(source + last));
    }
  }

  [[gnu::always_inline]] static void transpose_square(const T* from, int64_t from_stride, T* to,
                                                      int64_t to_stride, T scale) {
    Vector square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i, from += from_stride) square[i] = scale * V::load(from);
    V::transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i, to += to_stride) V::store(to, square[i]);
  }
};

}  // namespace shardwright::internal::simd
