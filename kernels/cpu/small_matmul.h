// Matmuls of matrices that fit in the cache, such as attention's blocks, on the calling thread.
#pragma once

#include "kernels/cpu/blas.h"

namespace shardwright::internal {

// As `multiply`, but b's rows are contiguous. OpenBLAS has kernels for such sizes only with
// AVX-512. Without it, packing the operands takes a large part of the time.
template <typename T>
void multiply_small(MatmulSize size, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool accumulate,
                    T scale = 1);

// What that does for floats on a processor with AVX2 alone. On x86 it needs AVX2 and FMA.
void multiply_in_registers(MatmulSize size, Matrix<float> a, Matrix<float> b, Matrix<float> c,
                           bool accumulate, float scale);

}  // namespace shardwright::internal
