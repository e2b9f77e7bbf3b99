// Builds each stage's programs: one for each set of ranks whose shards have the same shapes.
#pragma once

#include "kernels/program.h"
#include "parallel/pipeline/order.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Fills in the stages, transfers and arguments of `plan`, whose other fields are set. Returns the
// warnings of the expansions that were chosen.
std::vector<std::string> build_programs(const SpmdGraph& spmd, const TaskGraph& tasks,
                                        const std::vector<std::vector<OrderEntry>>& order,
                                        const Target& target, PlanData& plan);

}  // namespace shardwright::internal
