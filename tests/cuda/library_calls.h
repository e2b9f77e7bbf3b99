// Calls of the kinds that are not generated, in the forms that the contract allows.
#pragma once

#include <vector>

#include "core/call.h"

namespace shardwright::internal {

std::vector<Call> scatter_adds();
std::vector<Call> copies();
std::vector<Call> matmuls();

// Each kAttention is followed by its kAttentionGrad, which reads the same buffers.
std::vector<Call> attentions();

}  // namespace shardwright::internal
