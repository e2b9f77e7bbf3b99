// Which attention a GPU gives to cuDNN, and with what operands and workspace. Needs no device.
//
// The call has the spec's optional inputs, of any of their types and with any strides, except that
// sinks are dense float32. It has no dropout and no bias gradient. Its attribute "masking" says how
// cuDNN learns of the masks; see cudnn_attention_layout.h.
#pragma once

#include <string>
#include <vector>

#include "kernels/library/attention.h"

namespace shardwright::internal {

// Empty if cuDNN takes both the forward pass and the gradient. `inputs` are the forward op's.
std::string why_not_cudnn_attention(const AttentionSpec& spec,
                                    const std::vector<TensorType>& inputs, const Target& target);

// See LibraryCallEntry::fit.
std::vector<View> fit_cudnn_attention(Call call, fuse::Emitter& emitter);

// Whether the optional inputs are as above, and the masking suits them and the heads' strides. The
// required operands must have their ranks.
bool has_cudnn_attention_operands(const Call& call);

// The workspace that a plan reserves. The device prefers the engines that fit in it.
int64_t cudnn_attention_workspace_bytes(const Call& call, const Target& target);

}  // namespace shardwright::internal
