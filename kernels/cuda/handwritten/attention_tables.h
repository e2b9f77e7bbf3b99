// The kernels that read an attention call's masks, and fill the tables of its AttentionLayout.
#pragma once

#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/library/cudnn_attention_layout.h"

namespace shardwright::internal {

// The text follows `tile_prelude`. It defines the call's sizes, a macro for the elements of each
// table, `sees(operands, batch, head, query, key)`, and the entries of the launches. Those are the
// ones that come before cuDNN, and before our own attention.
CudaSource attention_tables(const Call& call, const AttentionLayout& layout);

// Copies the log-sum-exp of the delegated queries: from cuDNN's statistics in the forward pass, and
// to them for the gradient. Its entry is in the text above.
CudaLaunch attention_statistics_launch(const Call& call, const AttentionLayout& layout);

}  // namespace shardwright::internal
