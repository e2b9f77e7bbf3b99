// The table of all the loops, for the source that compiles them for one instruction set.
#pragma once

#include "kernels/cpu/simd/dropout_loops.h"
#include "kernels/cpu/simd/matmul_loops.h"
#include "kernels/cpu/simd/softmax_loops.h"

namespace shardwright::internal::simd {

template <typename Isa, typename T>
inline constexpr Kernels<T> kKernelsOf = {
    .lanes = Vectors<Isa, T>::kLanes,
    .tile_rows = MatmulLoops<Isa, T>::kTileRows,
    .tile_columns = MatmulLoops<Isa, T>::kTileVectors* Vectors<Isa, T>::kLanes,
    .multiply = MatmulLoops<Isa, T>::multiply,
    .multiply_tile = MatmulLoops<Isa, T>::template multiply_tile<>,
    .pack = MatmulLoops<Isa, T>::pack,
    .unpack = MatmulLoops<Isa, T>::unpack,
    .transpose = MatmulLoops<Isa, T>::transpose,
    .softmax_step = SoftmaxLoops<Isa, T>::softmax_step,
    .scale_columns = SoftmaxLoops<Isa, T>::scale_columns,
    .softmax_gradient = SoftmaxLoops<Isa, T>::softmax_gradient,
    .dropout_factors = DropoutLoops<Isa, T>::dropout_factors};

}  // namespace shardwright::internal::simd
