// Runs a loop nest without compiling it.
#pragma once

#include "core/device/device.h"
#include "kernels/schedule/nest.h"

namespace shardwright::internal::codegen {

// Runs every thread of every block on host memory, with floats in float64. Throws an Error at what
// would be undefined on a device: an access out of bounds or misaligned, a read of an array before
// it is written, a race on shared memory, a shuffle or barrier that some threads miss, or an
// integer outside the range that the nest claims for it.
void interpret(const Nest& nest, const Operands& operands);

}  // namespace shardwright::internal::codegen
