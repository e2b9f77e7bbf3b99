// Attention's masks, drawn as text.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "core/ops/attention_spec.h"

namespace shardwright::internal {

using AttentionArrays = std::map<AttentionInput, Array>;

// The inputs in `wanted`, for samples that are drawn with a character for each token. A letter is a
// token of that document, which is masked if the letter is a capital. A token's start is the first
// of the adjacent tokens of its document. Each character stands for `scale` tokens.
AttentionArrays drawn_masks(const std::vector<std::string>& samples,
                            const std::vector<AttentionInput>& wanted, int scale = 1);

// Twelve samples of 20 characters: padding on either side, packed documents, and then holes,
// documents that come back, more documents than cuDNN has room for, and nothing to see at all.
std::vector<std::string> samples_of_every_kind();

// Every seventh query sees nothing.
Array random_attention_mask(const Shape& shape);
// It has entries of minus infinity, and every fifth query's whole row is very low.
Array random_attention_bias(DType dtype, const Shape& shape);

}  // namespace shardwright::internal
