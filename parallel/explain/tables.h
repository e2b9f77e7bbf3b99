// What the text and the page of a plan share.
#pragma once

#include <map>

#include "parallel/planned.h"

namespace shardwright::internal {

using Row = std::vector<std::string>;

// How to read the sharding column of a table of nodes.
constexpr std::string_view kShardingKey =
    "In a sharding, /k@s is k shards on ranks that are s apart, and /tk is k micro-batches.";

// Returns the rows as text, in aligned columns.
std::string table_of(const std::vector<Row>& rows);

// A text table of the user's nodes, each with its stage, sharding, local shape and collectives.
std::string table_of_nodes(const Planned& planned);

// The plan's warnings and then its notes, each after "warning: " or "note: ".
Row notices_of(const Planned& planned);

// The plan's slow paths, each after "slow path: ".
Row slow_path_lines(const std::vector<SlowPath>& paths);

// For each node's name, the transfers that it or its gradient needs.
std::map<std::string, Row> collectives_by_name(const PlanData& data);

// "blocks.*.mlp.up" for "blocks.3.mlp.up".
std::string without_numbers(const std::string& name);

}  // namespace shardwright::internal
