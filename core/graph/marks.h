// What a user has said about a primitive. The planner reads it when it plans.
#pragma once

#include <optional>
#include <string>

#include "core/graph/ir.h"
#include "core/graph/layer.h"
#include "core/graph/primitive.h"
#include "core/graph/strategy.h"

namespace shardwright::internal {

struct Marks {
  Strategy in_strategy;
  Strategy out_strategy;
  // The planner's choice for q, k and v, if the node is the last of an attention that it
  // recognises.
  Strategy attention_strategy;
  int stage = -1;
  std::optional<bool> recompute;
  std::string instance_name;
  // Set by add_prim_attr, or with no value, removed by del_prim_attr.
  std::map<std::string, std::optional<Attr>, std::less<>> attrs;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  CheckElim check_elim;   // A subclass's override, if it has one.
  bool searched = false;  // Whether the strategies are the planner's own.
};

struct LayerMarks {
  int stage = -1;
  std::optional<bool> recompute;
};

struct LayerAccess {
  static const std::shared_ptr<LayerMarks>& marks(const Layer& layer) { return layer.marks_; }
};

// The scope in which a user's node was made, and then its instance name if it has one.
std::string name_of(const Node& node);

// The origin of a user's node, with the names that its marks now give.
Origin origin_of(const Node& node);

// "x, w -> y; axis=0, note=abc": the names and attributes among the marks.
std::string describe(const Marks& marks);

// A copy of a user's graph, numbered alike, whose nodes have their final attributes and their
// subclasses' answers to check_elim. It shares the user's marks. An attribute that changes a type
// or a wrong answer is a PlanError, and what a subclass throws passes through.
std::shared_ptr<Ir> resolve_marks(const std::shared_ptr<Ir>& graph);

// Throws a PlanError unless `value` may stand for the result of node `n`.
void check_stand_in(const Ir& graph, int n, int value);

// As `resolve_marks`, with names and layers' marks worked into each node's origin. Later marks and
// later nodes leave it alone, and it holds no code of the user's.
std::shared_ptr<const Ir> snapshot(const std::shared_ptr<Ir>& graph);

}  // namespace shardwright::internal
