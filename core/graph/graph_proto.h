// A user's graph to and from its message, which has everything but the given first values.
#pragma once

#include <memory>
#include <vector>

#include "core/graph/ir.h"
#include "core/graph/strategy.h"
#include "core/io/types_proto.h"
#include "proto/graph.pb.h"

namespace shardwright::internal {

void store_strategy(const Strategy& strategy, Messages<proto::Graph::Sharding>* to);
Strategy load_strategy(const Messages<proto::Graph::Sharding>& from);

// `graph` has its marks resolved.
proto::Graph store_graph(const Ir& graph, const std::vector<int>& outputs);
// Applies each op again. Whatever does not fit together is a ValueError or a TypeError.
std::shared_ptr<Ir> load_graph(const proto::Graph& stored);

}  // namespace shardwright::internal
