// Depthwise convolutions, and others whose groups are too narrow for a matmul.
#pragma once

#include "core/ops/convolution_sizes.h"
#include "kernels/cpu/library.h"

namespace shardwright::internal {

bool suits_direct_convolution(const Convolution& c);

std::shared_ptr<Kernel> make_direct_convolution(const Call& call, CpuContext& context);

}  // namespace shardwright::internal
