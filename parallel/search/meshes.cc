#include "parallel/search/meshes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "parallel/search/axis_roles.h"

namespace shardwright::internal {
namespace {

// The most ranks that the search lets communicate in every layer.
constexpr int kMostInnerRanks = 256;

// The coarsest mesh in which every axis of a mark is a run of axes, as far as the marks' axes nest.
Mesh mesh_of_marks(const Constraints& constraints, int ranks) {
  std::set<int64_t> strides = {ranks};
  for (const auto& [node, sharding] : constraints) {
    for (Axis axis : axes_of(sharding)) strides.insert({axis.stride, axis.stride * axis.size});
  }
  Mesh mesh;
  int64_t below = 1;
  for (int64_t stride : strides) {
    if (stride == below || stride % below != 0) continue;
    mesh.insert(mesh.begin(), MeshAxis{{stride / below, below}});
    below = stride;
  }
  return mesh;
}

// Grouped-query attention has two indices for its heads, so an axis that does not divide the key
// heads must be two axes as well. Returns the size of the one that shards the key heads.
int64_t outer_heads(const SearchGraph& graph, int count) {
  for (const Part& part : graph.parts) {
    if (part.kind != Part::Kind::kAttention) continue;
    for (const std::vector<int>& dim : part.rule().inputs[0]) {
      if (dim.size() > 1) return std::gcd<int64_t>(part.rule().indices[dim[0]].extent, count);
    }
  }
  return count;
}

NamedMesh named_mesh(const SearchGraph& graph, int dp, int ep, int cp, int tp, bool sp) {
  NamedMesh named{{}, {.dp = dp, .tp = tp, .cp = cp, .ep = ep, .sp = sp}};
  const auto add = [&](int64_t size, int64_t stride, AxisRole role) {
    if (size > 1) named.mesh.push_back({{size, stride}, role});
  };
  const auto add_halves = [&](int64_t size, int64_t outer, int64_t stride, AxisRole role) {
    add(outer, stride * size / outer, role);
    add(size / outer, stride, role);
  };
  add(dp, int64_t{ep} * cp * tp, AxisRole::kBatch);
  add(ep, int64_t{cp} * tp, AxisRole::kExperts);
  const int64_t by_tp = outer_heads(graph, tp);
  add_halves(tp, by_tp, 1, sp ? AxisRole::kWeightsAndSamples : AxisRole::kWeights);
  add_halves(cp, std::gcd<int64_t>(outer_heads(graph, tp * cp) / by_tp, cp), tp,
             AxisRole::kSamples);
  return named;
}

std::vector<int> degrees_in(int ranks, std::optional<int> fixed, bool is_of_use) {
  if (fixed) return ranks % *fixed == 0 ? std::vector{*fixed} : std::vector<int>();
  return is_of_use ? divisors_of(ranks) : std::vector{1};
}

}  // namespace

std::vector<int> divisors_of(int64_t count) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= std::min<int64_t>(count, kMaxDevices); ++divisor) {
    if (count % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

NamedMesh mesh_of_degrees(const SearchGraph& graph, const Degrees& degrees) {
  return named_mesh(graph, degrees.dp.value_or(1), degrees.ep.value_or(1), degrees.cp.value_or(1),
                    degrees.tp.value_or(1), degrees.sp.value_or(false));
}

std::vector<NamedMesh> list_meshes(const SearchGraph& graph, int ranks, const Degrees& fixed,
                                   const Constraints& constraints, bool thorough) {
  const bool shards_layers = fixed.tp > 1 || fixed.cp > 1 || fixed.ep > 1;
  if (!constraints.empty() && !shards_layers) return {{mesh_of_marks(constraints, ranks), {}}};
  const auto any_part = [&](const auto& test) { return std::ranges::any_of(graph.parts, test); };
  const bool has_weights = any_part([](const Part& part) { return part.weight >= 0; });
  const bool has_samples =
      any_part([](const Part& part) { return part.is_heavy() && !part.along_samples.empty(); });
  std::vector<NamedMesh> meshes;
  for (int tp : degrees_in(ranks, fixed.tp, has_weights)) {
    for (int cp : degrees_in(ranks / tp, fixed.cp, has_samples)) {
      if (tp * cp > kMostInnerRanks && !(fixed.tp && fixed.cp)) continue;
      for (int ep : degrees_in(ranks / tp / cp, fixed.ep, any_part(has_experts))) {
        const int dp = ranks / tp / cp / ep;
        if (fixed.dp.value_or(dp) != dp) continue;
        if (tp == 1 || !fixed.sp.value_or(false))
          meshes.push_back(named_mesh(graph, dp, ep, cp, tp, false));
        if (tp > 1 && fixed.sp.value_or(true))
          meshes.push_back(named_mesh(graph, dp, ep, cp, tp, true));
      }
    }
  }
  if (fixed.dp || fixed.tp || fixed.cp || fixed.ep || fixed.sp || ranks == 1) return meshes;
  for (int inner : thorough ? divisors_of(ranks) : std::vector{1}) {
    if (inner == ranks) continue;
    meshes.push_back({{{{ranks / inner, inner}}}, {}});
    if (inner > 1) meshes.back().mesh.push_back({{inner, 1}});
  }
  return meshes;
}

}  // namespace shardwright::internal
