// Matmuls (GEMM) by our own micro-kernel, on the calling thread.
#pragma once

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd/kernels.h"

namespace shardwright::internal {

// c[m, n] = a[m, k] b[k, n] + addend, where k > 0. The addend is c, a row with a stride of 0, or
// null. Its rows and c's are contiguous. T is float or double.
template <typename T>
void gemm(const simd::Kernels<T>& kernels, MatmulSize size, Matrix<T> a, Matrix<T> b,
          Matrix<T> addend, Matrix<T> c);

}  // namespace shardwright::internal
