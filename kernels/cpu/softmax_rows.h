// The part of attention between its matmuls, one row of scores at a time.
#pragma once

#include <span>

namespace shardwright::internal {

// Turns scores into probabilities, and returns their log-sum-exp.
float softmax_row(std::span<float> scores);
double softmax_row(std::span<double> scores);

// Turns scores into probabilities again, and the probabilities' gradient into the scores'.
void softmax_row_gradient(std::span<float> scores, float log_sum_exp, float* gradient);
void softmax_row_gradient(std::span<double> scores, double log_sum_exp, double* gradient);

}  // namespace shardwright::internal
