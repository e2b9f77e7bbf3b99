// A 3 x 3 convolution by Winograd's method.
#pragma once

#include "kernels/cpu/library.h"

namespace shardwright::internal {

// For a convolution with the flag "winograd".
std::shared_ptr<Kernel> make_cpu_winograd(const Call& call, CpuContext& context);

}  // namespace shardwright::internal
