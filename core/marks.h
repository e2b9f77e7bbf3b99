// What a user has said about a primitive. The planner reads it when it plans.
#pragma once

#include <optional>
#include <string>

#include "core/ir.h"
#include "core/strategy.h"

namespace shardwright::internal {

struct Marks {
  Strategy in_strategy;
  Strategy out_strategy;
  int stage = -1;
  std::optional<bool> recompute;
  std::string instance_name;
};

// The scope in which a user's node was made, and then its instance name if it has one.
std::string name_of(const Node& node);

// A copy of a user's graph that later marks and later nodes leave alone.
std::shared_ptr<const Ir> snapshot(const Ir& graph);

}  // namespace shardwright::internal
