// Chooses how each node of a library is run.
#pragma once

#include <map>
#include <string>

#include "core/device/target.h"
#include "core/graph/ir.h"

namespace shardwright::internal {

struct ExpansionChoices {
  std::map<std::string, std::string> by_node;  // For the nodes of users' libraries.
};

// The node's own choice, else its library's in `defaults`, else the one that the library was
// registered with, else the best that applies. One that was asked for and does not apply is a
// PlanError. Nodes keep their inputs and outputs.
ExpansionChoices choose_expansions(Ir& ir, const Target& target, Precision precision,
                                   const std::map<std::string, std::string>& defaults);

}  // namespace shardwright::internal
