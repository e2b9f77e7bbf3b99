// The device meshes that a stage's ranks can form.
#pragma once

#include "parallel/search/shardings.h"

namespace shardwright::internal {

struct NamedMesh {
  Mesh mesh;
  Degrees degrees;  // dp, tp, cp, ep and sp; none if the axes may shard anything.
};

// In ascending order.
std::vector<int> divisors_of(int64_t count);

// Ranks fill [dp, ep, cp, tp] row-major. A degree that is not set is 1.
NamedMesh mesh_of_degrees(const SearchGraph& graph, const Degrees& degrees);

// Those that agree with `fixed`. Where marks fix shardings and no tp, cp or ep is asked for, the
// only mesh is that of the marks.
std::vector<NamedMesh> list_meshes(const SearchGraph& graph, int ranks, const Degrees& fixed,
                                   const Constraints& constraints, bool thorough);

}  // namespace shardwright::internal
