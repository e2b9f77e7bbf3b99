#include "parallel/recipes/layers.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "parallel/search/axis_roles.h"

namespace shardwright::internal {
namespace {

// The nodes that need a stage, in order. A boundary is named by the position that follows it.
class StagedNodes {
 public:
  explicit StagedNodes(const SearchGraph& graph) : graph_(graph) {
    const Ir& ir = *graph.ir;
    std::vector<int> last_reader(ir.values.size(), -1);
    for (int n = 0; n < std::ssize(ir.nodes); ++n) {
      if (!graph.staged[n]) continue;
      nodes_.push_back(n);
      for (int input : ir.nodes[n].inputs) last_reader[input] = n;
    }
    std::vector<int64_t> freed(ir.nodes.size());
    int64_t live = 0;
    for (int n : nodes_) {
      crossing_.push_back(live);
      live -= freed[n];
      for (int output : ir.nodes[n].outputs) {
        if (last_reader[output] < 0) continue;
        live += ir.type(output).bytes();
        freed[last_reader[output]] += ir.type(output).bytes();
      }
    }
  }

  int size() const { return static_cast<int>(nodes_.size()); }
  int node(int position) const { return nodes_[position]; }
  const Part& part(int position) const { return graph_.parts[graph_.part_of[nodes_[position]]]; }

  // The positions from `begin` up to `end` whose parts pass the test.
  template <typename Test>
  std::vector<int> find(int begin, int end, const Test& test) const {
    std::vector<int> found;
    for (int position = begin; position < end; ++position) {
      if (std::invoke(test, part(position))) found.push_back(position);
    }
    return found;
  }

  // The boundary from `first` to `last` that the fewest bytes cross.
  int narrowest(int first, int last, bool prefers_late) const {
    int best = first;
    for (int position = first; position <= last; ++position) {
      if (crossing_[position] < crossing_[best] + (prefers_late ? 1 : 0)) best = position;
    }
    return best;
  }

  // Where the layer of an attention begins, at `first` or later. The residual stream crosses alone
  // both before the previous MLP and after it, so the last gap between heavy nodes that is about
  // as narrow as any wins. "About" allows for small values, such as a running balancing loss.
  int start_of_layer(int first, int attention) const {
    constexpr double kAboutEqual = 1.1;
    const auto least = static_cast<double>(crossing_[narrowest(first, attention, true)]);
    int start = first;
    for (int heavy : find(first, attention + 1, &Part::is_heavy)) {
      const int boundary = narrowest(first, heavy, true);
      if (static_cast<double>(crossing_[boundary]) <= kAboutEqual * least) start = boundary;
      first = heavy + 1;
    }
    return start;
  }

 private:
  const SearchGraph& graph_;
  std::vector<int> nodes_;
  std::vector<int64_t> crossing_;  // The bytes that are live before each position.
};

// The position at which each layer begins, and then the head's, if the last layer is followed by
// one.
std::vector<int> layer_boundaries(const StagedNodes& nodes, const std::vector<int>& attentions) {
  const std::vector<int> embeddings = nodes.find(
      0, attentions[0], [](const Part& part) { return part.kind == Part::Kind::kLookup; });
  std::vector<int> starts;
  int first = embeddings.empty() ? 0 : embeddings.back() + 1;
  for (int attention : attentions) {
    starts.push_back(nodes.start_of_layer(first, attention));
    first = attention + 1;
  }
  // The last layer has as many heavy nodes after its attention as the layer before it has. A lone
  // layer takes all of them but one, which is the head.
  const std::vector<int> heavy = nodes.find(attentions.back(), nodes.size(), &Part::is_heavy);
  const size_t own = attentions.size() > 1
                         ? nodes.find(attentions.end()[-2], starts.back(), &Part::is_heavy).size()
                         : heavy.size() - 1;
  if (own > 0 && own < heavy.size())
    starts.push_back(nodes.narrowest(heavy[own - 1] + 1, heavy[own], false));
  return starts;
}

// Unit 0 has the embeddings, and units 1 to L the layers.
LayerDivision transformer_layers(const SearchGraph& graph, const StagedNodes& nodes,
                                 const std::vector<int>& attentions, int stages) {
  LayerDivision layers{.stage_starts = {0}};
  std::vector<int>& unit_of = layers.division.unit_of;
  unit_of.resize(graph.ir->nodes.size());
  for (int boundary : layer_boundaries(nodes, attentions)) unit_of[nodes.node(boundary)] = 1;
  std::partial_sum(unit_of.begin(), unit_of.end(), unit_of.begin());
  const int64_t count = std::ssize(attentions);
  for (int stage = 1; stage < stages; ++stage)
    layers.stage_starts.push_back(static_cast<int>(1 + (stage * count + stages - 1) / stages));
  return layers;
}

double forward_operations(const Part& part) {
  const PassWork& work = part.profile_op->forward;
  double operations = work.operations + work.attention_flops;
  for (const MatmulShape& shape : work.matmuls)
    operations += 2 * shape.batch * shape.m * shape.n * shape.k;
  return operations;
}

// Each stage begins at the unit that is nearest to its share of the arithmetic.
LayerDivision balanced_layers(const SearchGraph& graph, int stages) {
  const bool has_blocks = std::ssize(graph.coarse.units) >= stages;
  const Division& division = has_blocks ? graph.coarse : graph.fine;
  const auto units = static_cast<int>(division.units.size());
  if (units < stages) {
    throw ValueError(fmt::format(
        "a pipeline of {} stages needs a matmul, a convolution or a lookup for each, and the graph "
        "has {}. Use a smaller pp, or mark the stages with set_stage.",
        stages, units));
  }
  std::vector<double> before(units + 1);  // The operations of all earlier units.
  for (int unit = 0; unit < units; ++unit) {
    before[unit + 1] = before[unit];
    for (int part : division.kinds[division.units[unit]].parts)
      before[unit + 1] += forward_operations(graph.parts[part]);
  }
  LayerDivision layers{.division = {.unit_of = division.unit_of}, .stage_starts = {0}};
  for (int stage = 1; stage < stages; ++stage) {
    const double share = before.back() * stage / stages;
    int start = layers.stage_starts.back() + 1;
    while (start < units - (stages - stage) && before[start] + before[start + 1] < 2 * share)
      ++start;
    layers.stage_starts.push_back(start);
  }
  return layers;
}

}  // namespace

ModelSizes sizes_of(const SearchGraph& graph) {
  ModelSizes sizes;
  for (size_t n = 0; n < graph.staged.size(); ++n) {
    if (graph.staged[n] && is_attention_part(graph.parts[graph.part_of[n]])) ++sizes.layers;
  }
  for (const Part& part : graph.parts) {
    const auto extent = [&](int index) { return part.rule().indices[index].extent; };
    if (has_experts(part)) sizes.experts = std::max(sizes.experts, extent(part.matmul.batch[0]));
    if (!is_attention_part(part)) continue;
    int64_t heads = 1;
    for (int index : head_indices(part)) heads *= extent(index);
    sizes.heads = std::max(sizes.heads, heads);
  }
  return sizes;
}

LayerDivision find_layers(const SearchGraph& graph, int stages) {
  const StagedNodes nodes(graph);
  const std::vector<int> attentions = nodes.find(0, nodes.size(), is_attention_part);
  return attentions.empty() ? balanced_layers(graph, stages)
                            : transformer_layers(graph, nodes, attentions, stages);
}

}  // namespace shardwright::internal
