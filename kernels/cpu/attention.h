// The CPU's kernel for attention and its gradient.
#pragma once

#include <memory>

#include "kernels/cpu/library.h"
#include "kernels/cpu/simd/kernels.h"

namespace shardwright::internal {

// The kernel for a call of either kind. The device gives it this processor's fastest instructions.
std::shared_ptr<Kernel> make_cpu_attention(const Call& call, CpuContext& context,
                                           const simd::InstructionSet& instructions);

}  // namespace shardwright::internal
