// Generated calls of the kinds that training makes, over a matrix of any size and float type.
#pragma once

#include "core/device/call.h"

namespace shardwright::internal::codegen {

struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kFloat32;
};

Call bias_gelu(Matrix m);
// Stores the input's gradient, and sums it for the bias.
Call bias_gelu_gradient(Matrix m);
// Updates weights and both moments in place, and stores a copy of the weights in `m.dtype`.
Call adamw(Matrix m);
// Rotates the two halves of each head, of which there are three.
Call rotary(Matrix m);
// Three matrices side by side.
Call concat(Matrix m);
Call embedding(Matrix m);
// Stores the sum, its norm, and each row's mean and inverse deviation.
Call residual_norm(Matrix m);
// Stores the gradients of the input, the weight and the bias.
Call norm_gradient(Matrix m);
// Stores each row's loss, and the gradient over the logits.
Call cross_entropy(Matrix m);
// The sum of those losses.
Call total_cross_entropy(Matrix m);
// Adds the sum of each column to its accumulator, in place.
Call column_sum(Matrix m);
// Subtracts each column's mean and divides by its deviation, in place.
Call standardize_columns(Matrix m);
Call sum_of_squares(Matrix m);
// The products of a matrix with its own rows, less each row's largest.
Call shifted_gram(Matrix m);
// Dropout on a shard of a tensor that has `whole_columns`. Its rows and columns start at launch
// arguments 0 and 1. It also stores each row's count of survivors, if `counts`.
Call dropout_shard(Matrix m, int64_t whole_columns, bool counts);

// The same call, with each of its matrices' rows padded to a multiple of eight elements.
Call with_padded_rows(Call call);

}  // namespace shardwright::internal::codegen
