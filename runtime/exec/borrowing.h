// How an evaluation plan reads the parameters of a training plan that has not left them dense, as
// when it has joined the weights of Q, K and V.
#pragma once

#include "parallel/memory/relocate.h"

namespace shardwright::internal {

// Moves the program's calls to those parameters' places, and returns the relocations that it has
// made. A parameter that one of the calls cannot read in its place is left out, and must be copied.
Relocations read_in_place(Relocations parameters, DeviceKind device, Program& program);

// The copy of `elements` from their placement in its input's buffer to the start of its output's.
Call dense_copy_of(const Relocation& parameter, int64_t elements);

}  // namespace shardwright::internal
