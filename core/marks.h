// What a user has said about a primitive. The planner reads it when it plans.
#pragma once

#include <optional>
#include <string>

#include "core/ir.h"
#include "core/primitive.h"
#include "core/strategy.h"

namespace shardwright::internal {

struct Marks {
  Strategy in_strategy;
  Strategy out_strategy;
  int stage = -1;
  std::optional<bool> recompute;
  std::string instance_name;
  // Set by add_prim_attr, or with no value, removed by del_prim_attr.
  std::map<std::string, std::optional<Attr>, std::less<>> attrs;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  CheckElim check_elim;  // A subclass's.
};

struct LayerMarks {
  int stage = -1;
  std::optional<bool> recompute;
};

// The scope in which a user's node was made, and then its instance name if it has one.
std::string name_of(const Node& node);

// A copy of a user's graph that later marks and later nodes leave alone.
std::shared_ptr<const Ir> snapshot(const Ir& graph);

}  // namespace shardwright::internal
