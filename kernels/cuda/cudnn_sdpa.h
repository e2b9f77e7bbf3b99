// Runs an attention call through cuDNN's scaled dot-product attention (SDPA), with the kernels of
// ours that come before and after it. See kernels/library/cudnn_attention_layout.h for the method.
#pragma once

#include <functional>

#include "kernels/cuda/kernels.h"

namespace shardwright::internal {

// Makes the kernel of one SDPA graph, which is described as a call of the same kind. Its operands
// have cuDNN's dimensions, [sequence, head, position, width], and it has these attributes:
//
//   scale, softcap, deterministic              as in the attention call
//   left_bound, right_bound, bottom_right      the CudnnBand; a bound may be absent
//   sinks, bias                                the place of that input, if it is present
//   lengths                                    the place of the queries' lengths; the keys' follow
//   offsets                                    the place of the first of the ragged offsets, which
//                                              are in the order of AttentionLayout::RaggedTensor
//   total_queries, total_keys                  bounds on the tokens of ragged tensors
using PrepareSdpa = std::function<std::shared_ptr<Kernel>(const Call& graph)>;

// Throws Unsupported if cuDNN cannot take the call's operands.
std::shared_ptr<Kernel> prepare_sdpa(Gpu& gpu, const Call& call, size_t cudnn_version,
                                     const PrepareSdpa& prepare_graph);

}  // namespace shardwright::internal
