// Low-rank adapters, as a rewrite of a graph.
#pragma once

#include <string>
#include <vector>

#include "models/language_model.h"

namespace shardwright {

// A matmul x W becomes x W + dropout(x) A B * alpha / rank. For "up.weight", the new parameters
// are "up.lora_a", [inputs, rank], and "up.lora_b", [rank, outputs], which starts at zero. A
// look-up W[ids] becomes W[ids] + A[ids] B * alpha / rank, and there it is A that starts at zero.
// A tied table has one adapter for its look-ups, and another that is named after its matmul.
struct Lora {
  int64_t rank = 8;
  double alpha = 0;  // 0 for twice the rank.
  double dropout = 0;
  // Shell patterns for the ends of the weights' names, such as "attn.q". The default, which
  // "all-linear" also names, is every trainable matrix that is only the right side of matmuls.
  std::vector<std::string> targets = {};

  double alpha_or_default() const { return alpha != 0 ? alpha : 2 * static_cast<double>(rank); }
};

// Gives `tensors` in a new graph that has the adapters, and whose other parameters are frozen. It
// shares the old one's marks. A target that matches no such matrix is a ValueError.
std::vector<Tensor> add_lora(const std::vector<Tensor>& tensors, const Lora& lora);

// The default leaves out the head, and a target may also be a name in `transformers`, as "q_proj".
models::LanguageModel add_lora(const models::LanguageModel& model, const Lora& lora);

}  // namespace shardwright
