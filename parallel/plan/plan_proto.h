// A plan as bytes: a wire format between processes of one release. The format is proto/plan.proto.
#pragma once

#include <string>
#include <string_view>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

constexpr int kPlanFormatVersion = 4;

// Equal plans give equal bytes. A plan of 2 GiB or more is a PlanError.
std::string serialize_plan(const PlanData& plan);

// Bytes that are foreign, truncated, damaged or of another version are a PlanError. The result
// still has to pass `check_plan`.
PlanData parse_plan(std::string_view bytes);

}  // namespace shardwright::internal
