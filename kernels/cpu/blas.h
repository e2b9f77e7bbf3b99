// Matmuls (GEMM) on the calling thread. Any number of threads may call at once.
#pragma once

#include "kernels/cpu/matrix.h"

namespace shardwright::internal {

// For whoever calls OpenBLAS other than through `multiply`.
void keep_blas_on_this_thread();

// c[m, n] = a[m, k] b[k, n], plus the optional bias[n], and added to c if `accumulate`. c's rows
// are contiguous. T is float or double. It runs on OpenBLAS, or on gemm.h where that is faster. A
// size or stride beyond the 32 bits of BLAS may be an Error.
template <typename T>
void multiply(MatmulSize size, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool accumulate,
              T* bias = nullptr);

}  // namespace shardwright::internal
