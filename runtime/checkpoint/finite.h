// The test that keeps a state that has diverged from being saved over a sound one, or resumed.
#pragma once

#include <string_view>

#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

// Whether these elements of the tensor `name` hold no NaN, and no infinity unless it is untrained.
bool is_finite(std::string_view name, DType dtype, std::string_view bytes,
               const PortNames& untrained);

// Returns the parameters for which the checkpoint holds no optimizer state. It stands in for
// `untrained_names` where there is no plan.
PortNames stateless_names(const Checkpoint& checkpoint);

}  // namespace shardwright::internal
