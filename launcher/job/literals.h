// A literal is an imported parameter that only stands for a number or a mask in the model's code.
// The planner may have built its value into the step, as it does with attention's scale, so a job
// cannot take another.
#pragma once

#include <filesystem>

#include "parallel/planned.h"

namespace shardwright::internal {

// A ValueError if the values, or the checkpoint that `folder` leads to, would change a literal.
void require_same_literals(const Ir& graph, const Arrays& values);
void require_same_literals(const Ir& graph, const std::filesystem::path& folder);

}  // namespace shardwright::internal
