// The scratch memory that a plan reserves for cuDNN's fused attention. Needs no device.
#pragma once

#include <cstdint>

#include "core/device/call.h"

namespace shardwright::internal {

// A cap for a kAttention or kAttentionGrad call. The device picks only engines that fit in it.
int64_t cudnn_attention_workspace_bytes(const Call& call);

}  // namespace shardwright::internal
