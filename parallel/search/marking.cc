#include "parallel/search/marking.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/ops/attention_spec.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::internal {
namespace {

// Spells each part's shardings as the strategies that `shard` takes.
class StrategyWriter {
 public:
  StrategyWriter(const SearchGraph& graph, const ShardingCandidate& candidate)
      : graph_(graph), candidate_(candidate), mesh_(candidate.mesh) {
    constexpr std::array kNames = {"dp", "ep", "tp", "tp", "cp", "axis"};
    for (const MeshAxis& axis : mesh_) {
      const std::string name = kNames.at(static_cast<size_t>(axis.role));
      const auto same = std::ranges::count_if(
          names_, [&](const std::string& other) { return other.starts_with(name); });
      names_.push_back(same == 0 ? name : fmt::format("{}{}", name, same + 1));
      ranks_ *= static_cast<int>(axis.axis.size);
    }
    std::vector<size_t> order(mesh_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](size_t a) { return mesh_[a].axis.stride; });
    Shape sizes;
    std::vector<std::string> names;
    for (size_t a : order) {
      sizes.push_back(mesh_[a].axis.size);
      names.push_back(names_[a]);
    }
    layout_.emplace(sizes, names);
  }

  // Empty where the part is left to follow its inputs.
  AddedMarks strategies_of(int p) const {
    const Part& part = graph_.parts[p];
    const Node& node = graph_.ir->nodes[part.node];
    const bool is_marked = node.marks && !node.marks->in_strategy.empty();
    const bool has_tensor = std::ranges::any_of(
        part.rule().inputs, [](const Rule::Dims& dims) { return !dims.empty(); });
    if (is_marked || !has_tensor || part.kind == Part::Kind::kView ||
        (!part.is_heavy() && follows_inputs(p)))
      return {};
    AddedMarks marks;
    for (const Rule::Dims& dims : part.rule().inputs) {
      const std::optional<Sharding> sharding = sharding_of(p, dims);
      if (!sharding) return {};
      marks.in_strategy.push_back(*sharding);
    }
    try {
      sharding_of_strategy(*graph_.ir, node, part.rule(), marks.in_strategy, ranks_);
    } catch (const PlanError&) {
      // No strategy expresses this sharding, so propagation must find it, or one as good.
      return {};
    }
    if (const Edge* edge = scattering_edge(p)) {
      if (const auto out = sharding_of(edge->to, graph_.parts[edge->to].rule().inputs[edge->slot]))
        marks.out_strategy = {*out};
    }
    return marks;
  }

 private:
  OperandSharding made(const Edge& edge, size_t a) const {
    const Rule& rule = graph_.parts[edge.from].rule();
    return place_of(rule, rule.outputs[edge.output], candidate_.shardings[edge.from][a]);
  }

  OperandSharding read(const Edge& edge, size_t a) const {
    const Rule& rule = graph_.parts[edge.to].rule();
    return place_of(rule, rule.inputs[edge.slot], candidate_.shardings[edge.to][a]);
  }

  // The edge to a reader that wants a matmul's partial sums sharded, if all its readers do. The
  // matmul then ends in a reduce-scatter.
  const Edge* scattering_edge(int p) const {
    if (!graph_.ir->nodes[graph_.parts[p].node].op->is(kContraction)) return nullptr;
    const Edge* found = nullptr;
    for (const Edge& edge : graph_.edges) {
      if (edge.from != p) continue;
      bool scatters = false;
      for (size_t a = 0; a < mesh_.size(); ++a)
        scatters |= made(edge, a).dim == OperandSharding::kLacking && read(edge, a).is_sharded();
      if (!scatters) return nullptr;
      found = found == nullptr ? &edge : found;
    }
    return found;
  }

  // Whether propagation from the part's inputs would give it the chosen shardings.
  bool follows_inputs(int p) const {
    const std::vector<int>& edges = graph_.edges_into[graph_.parts[p].node];
    for (size_t a = 0; a < mesh_.size(); ++a) {
      bool is_offered = candidate_.shardings[p][a].index < 0;
      for (int e : edges) {
        const Edge& edge = graph_.edges[e];
        const bool scatters =
            made(edge, a).dim == OperandSharding::kLacking && scattering_edge(edge.from) == &edge;
        if (made(edge, a).is_sharded() && made(edge, a) != read(edge, a)) return false;
        is_offered |= read(edge, a).is_sharded() && (made(edge, a).is_sharded() || scatters);
      }
      if (!is_offered) return false;
    }
    return !edges.empty();
  }

  // Where two axes shard one index, the one that is gathered between matmuls goes inside. That is
  // tp along a sample, and otherwise the one that was settled later.
  std::optional<Sharding> sharding_of(int p, const Rule::Dims& dims) const {
    const Part& part = graph_.parts[p];
    std::vector<std::vector<std::tuple<int64_t, int64_t, size_t>>> shardings(dims.size());
    for (size_t a = 0; a < mesh_.size(); ++a) {
      const AxisSharding axis_sharding = candidate_.shardings[p][a];
      const OperandSharding place = place_of(part.rule(), dims, axis_sharding);
      const bool by_stride = std::ranges::count(part.along_samples, axis_sharding) > 0;
      if (place.is_sharded())
        shardings[place.dim].emplace_back(place.outer, by_stride ? -mesh_[a].axis.stride : 0, a);
    }
    std::vector<Layout::Names> names(dims.size(), "None");
    Shape blocks(dims.size(), 1);
    for (size_t d = 0; d < dims.size(); ++d) {
      std::ranges::sort(shardings[d]);
      int64_t outer = shardings[d].empty() ? 1 : std::get<0>(shardings[d][0]);
      int64_t covered = outer;
      if (dims[d].size() == 1) blocks[d] = outer;
      for (const auto& [own_outer, order, a] : shardings[d]) {
        if (dims[d].size() == 1 && own_outer != outer && own_outer != covered) return std::nullopt;
        outer = own_outer;
        covered *= mesh_[a].axis.size;
        names[d].names.push_back(names_[a]);
      }
    }
    Sharding sharding = layout_.value()(names);
    for (int64_t d = 0; d < std::ssize(dims); ++d) {
      if (blocks[d] > 1) sharding = sharding.in_blocks(d, blocks[d]);
    }
    return sharding;
  }

  const SearchGraph& graph_;
  const ShardingCandidate& candidate_;
  const Mesh& mesh_;
  std::vector<std::string> names_;
  std::optional<Layout> layout_;
  int ranks_ = 1;
};

std::vector<AddedMarks> strategies_of_parts(const SearchGraph& graph,
                                            const ShardingCandidate* candidate) {
  std::vector<AddedMarks> marks(graph.parts.size());
  if (candidate == nullptr) return marks;
  // With no strategy at all, a graph is data-parallel.
  const Mesh& mesh = candidate->mesh;
  if (mesh.empty() || (mesh.size() == 1 && mesh[0].role == AxisRole::kBatch)) return marks;
  const StrategyWriter writer(graph, *candidate);
  for (int p = 0; p < std::ssize(marks); ++p) marks[p] = writer.strategies_of(p);
  return marks;
}

}  // namespace

std::vector<AddedMarks> marks_of(const SearchGraph& graph, const MarkChoices& choices) {
  const Ir& ir = *graph.ir;
  const std::vector<AddedMarks> of_parts = strategies_of_parts(graph, choices.shardings);
  const std::vector<int>& starts = choices.stage_starts;
  const std::vector<bool> in_full = flags_of_full_recompute(graph, *choices.division);
  std::vector<int> stages(ir.nodes.size(), -1);  // What each node has from its ancestors.
  std::vector<AddedMarks> all;
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    const int part = graph.part_of[n];
    if (part < 0) continue;
    for (int input : node.inputs) stages[n] = std::max(stages[n], stages[ir.values[input].node]);
    if (graph.user_nodes[n] < 0) continue;
    AddedMarks marks = of_parts[part];
    marks.node = graph.user_nodes[n];
    if (graph.recognized[n] && !marks.in_strategy.empty()) {
      marks.attention_strategy = std::exchange(marks.in_strategy, {});
      marks.attention_strategy.resize(kAttentionOperands);
    }
    const auto stage =
        static_cast<int>(std::ranges::upper_bound(starts, choices.division->unit_of[n]) -
                         starts.begin()) -
        1;
    if (graph.marked_stages == 0 && starts.size() > 1 && graph.staged[n] && stage > stages[n])
      marks.stage = stages[n] = stage;
    marks.recompute = !node.origin.recompute && (choices.recompute == Recompute::kFull
                                                     ? in_full[n]
                                                     : choices.recompute == Recompute::kSelective &&
                                                           graph.parts[part].recomputed[1]);
    if (marks.recompute || marks.stage >= 0 || !marks.in_strategy.empty() ||
        !marks.attention_strategy.empty())
      all.push_back(std::move(marks));
  }
  return all;
}

std::shared_ptr<const Ir> with_marks(const Ir& graph, const std::vector<AddedMarks>& marks) {
  const auto copy = std::make_shared<Ir>(graph);
  for (const AddedMarks& added : marks) {
    Node& node = copy->nodes[added.node];
    node.origin.recompute |= added.recompute;
    if (added.stage < 0 && added.in_strategy.empty() && added.attention_strategy.empty()) continue;
    node.marks = node.marks ? std::make_shared<Marks>(*node.marks) : std::make_shared<Marks>();
    if (added.stage >= 0) node.marks->stage = added.stage;
    node.marks->attention_strategy = added.attention_strategy;
    if (added.in_strategy.empty()) continue;
    node.marks->in_strategy = added.in_strategy;
    node.marks->out_strategy = added.out_strategy;
    node.marks->searched = true;
  }
  return copy;
}

}  // namespace shardwright::internal
