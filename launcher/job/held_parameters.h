// What a program sees of the frozen float32 parameters that its job holds in 16 bits; see
// core/passes/parameter_types.h.
#pragma once

#include <filesystem>

#include "parallel/planned.h"

namespace shardwright::internal {

// The values, with those parameters in float32 again.
Arrays widened_as_declared(const Planned& planned, Arrays values);

// Warns if new values for such parameters have bits that a step would have used, and will be lost.
void warn_of_rounding(const Planned& planned, const Arrays& values);
void warn_of_rounding(const Planned& planned, const std::filesystem::path& checkpoint);

}  // namespace shardwright::internal
