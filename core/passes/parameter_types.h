// The types in which a job holds its parameters, where those are not the graph's own.
//
//   The parameter                                       is held in
//   has 16 bits, and is trained                         float32, as the optimizer's master
//   is a frozen matrix that was stored in 16 bits       that type
//   is a frozen random matrix, under mixed precision    bfloat16
//
// A matrix here is one that only matmuls, convolutions and look-ups read. Mixed precision rounds it
// for all of those, so no case changes a value that the step computes with. Given values keep all
// their bits, so a frozen weight comes out of a job as it went in.
#pragma once

#include <map>
#include <string>

#include "core/graph/ir.h"

namespace shardwright::internal {

using ParameterTypes = std::map<std::string, DType, std::less<>>;

// `graph` is a user's, which knows where its parameters' values come from.
ParameterTypes held_parameter_types(const Ir& graph, Precision precision);

}  // namespace shardwright::internal
