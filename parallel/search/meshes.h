// The device matrices that a stage's ranks can form.
#pragma once

#include "parallel/search/shardings.h"

namespace shardwright::internal {

struct NamedMesh {
  Mesh mesh;
  Degrees degrees;  // dp, tp, cp, ep and sp; none if the axes may cut anything.
};

// Ascending.
std::vector<int> divisors_of(int64_t count);

// Ranks fill [dp, ep, cp, tp] row-major. Where there are `constraints`, the axes are theirs
// instead.
std::vector<NamedMesh> list_meshes(const SearchGraph& search_graph, int ranks, const Degrees& fixed,
                                   const Constraints& constraints, bool thorough);

}  // namespace shardwright::internal
