// Matrices in host memory, as the CPU's kernels pass them.
#pragma once

#include <cstdint>

namespace shardwright::internal {

// One of the two strides is 1, and the other at least that dimension's extent.
template <typename T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  T* row(int64_t i) const { return data + i * row_stride; }
  Matrix from(int64_t i, int64_t j = 0) const {
    return {row(i) + j * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct MatmulSize {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

}  // namespace shardwright::internal
