// The plans that `calibrate` times. They read no data.
#pragma once

#include "parallel/plan.h"

namespace shardwright::internal {

// A plan with matmuls, attention and generated kernels of many sizes, forward and backward. Every
// rank does all of it, so nothing is sent.
Plan kernel_probe(DeviceKind device, Precision precision, int ranks);

// A plan with all-reduces, all-gathers and reduce-scatters of many sizes, one after another, within
// each group of `group` neighbouring ranks.
Plan link_probe(DeviceKind device, int ranks, int group);

}  // namespace shardwright::internal
