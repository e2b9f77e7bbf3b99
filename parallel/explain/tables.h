// What the text and the page of a plan share.
#pragma once

#include <map>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

using Row = std::vector<std::string>;

// In aligned columns.
std::string table_of(const std::vector<Row>& rows);

// For each node's name, the transfers that it or its gradient needs.
std::map<std::string, Row> collectives_by_name(const PlanData& data);

// "blocks.*.mlp.up" for "blocks.3.mlp.up".
std::string without_numbers(const std::string& name);

}  // namespace shardwright::internal
