#include "parallel/search/search_graph.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/passes/attention/recognize.h"
#include "core/passes/batch/sample_wise.h"
#include "parallel/layout/node_sharding.h"
#include "parallel/optimize/rematerialize.h"
#include "parallel/pipeline/stages.h"
#include "parallel/search/units.h"

namespace shardwright::internal {
namespace {

// Equal neighbours may do best with different shardings, as a column-parallel matmul before a
// row-parallel one does. So a small graph shares nothing, and a short block shares with the next
// but one.
constexpr size_t kFewestNodesToShare = 32;
constexpr int64_t kShortBlock = 8;
constexpr size_t kMostOptions = 10;

// The index of a rule that lies at a place of one operand, whether or not it can be sharded.
std::optional<AxisSharding> index_at(const Rule& rule, const Rule::Dims& dims,
                                     OperandSharding place) {
  if (!place.is_sharded()) return std::nullopt;
  int64_t outer = place.outer;
  for (int index : dims[place.dim]) {
    const int64_t extent = rule.indices[index].extent;
    if (extent > outer && extent % outer == 0) return AxisSharding{index, outer};
    if (extent == 0 || outer % extent != 0) break;
    outer /= extent;
  }
  return std::nullopt;
}

std::optional<AxisSharding> sharding_at(const Rule& rule, const Rule::Dims& dims,
                                        OperandSharding place) {
  const std::optional<AxisSharding> found = index_at(rule, dims, place);
  return found && rule.indices[found->index].shardable ? found : std::nullopt;
}

bool add_new(std::vector<AxisSharding>& list, std::optional<AxisSharding> sharding) {
  if (!sharding || list.size() >= kMostOptions || std::ranges::count(list, *sharding) > 0)
    return false;
  list.push_back(*sharding);
  return true;
}

class SearchGraphBuilder {
 public:
  SearchGraphBuilder(SearchGraph& graph, const PlanOptions& options)
      : graph_(graph),
        ir_(*graph.ir),
        options_(options),
        readers_(readers(ir_)),
        values_(ir_.values.size()) {}

  void run(int loss) {
    trace_sources();
    if (options_.optimizer) trace_gradients(loss);
    const std::vector<Repeat> repeats = make_parts();
    make_edges();
    for (int n : active_) note_saved(n);
    for (Part& part : graph_.parts) describe_uses(part);
    const std::vector<bool> rematerialized = choose_rematerialized(ir_, activation_uses());
    for (Part& part : graph_.parts) choose_recomputed(part, rematerialized[part.node]);
    widen_options();
    divide(graph_, repeats);
  }

 private:
  struct ValueFacts {
    DependsOn source = DependsOn::kNothing;
    bool from_weight = false;
    bool trainable = false;  // It depends on a parameter that is trained.
    bool has_gradient = false;
    int root = 0;  // What it is a view of.
    bool saved = false;
    bool for_weights = false;
    bool library_reads = false;
  };

  void trace_sources() {
    const bool any_weight = std::ranges::any_of(ir_.nodes, is_variable);
    graph_.staged.resize(ir_.nodes.size());
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) {
      const Node& node = ir_.nodes[n];
      ValueFacts facts;
      if (is_input(node) && !ir_.type(node.outputs[0]).shape.empty()) {
        facts.source = DependsOn::kInput;
        if (const BatchAxis samples = samples_of_input(ir_, node))
          graph_.batch = std::max(graph_.batch, samples.size);
      } else if (is_variable(node)) {
        facts = {DependsOn::kWeight, true, is_trainable(node)};
      }
      for (int input : node.inputs) {
        facts.source = std::max(facts.source, values_[input].source);
        facts.from_weight |= values_[input].from_weight;
        facts.trainable |= values_[input].trainable && !node.op->is(kDetached);
      }
      for (int output : node.outputs) {
        values_[output] = facts;
        values_[output].trainable &= is_float(ir_.type(output).dtype);
        values_[output].root =
            node.op->is(kFree) && !node.inputs.empty() ? values_[node.inputs[0]].root : output;
      }
      if (facts.source != DependsOn::kInput || node.inputs.empty()) continue;
      active_.push_back(n);
      graph_.staged[n] = facts.from_weight || !any_weight;
    }
  }

  void trace_gradients(int loss) {
    values_[loss].has_gradient = values_[loss].trainable;
    for (auto node = ir_.nodes.rbegin(); node != ir_.nodes.rend(); ++node) {
      if (std::ranges::none_of(node->outputs, [&](int v) { return values_[v].has_gradient; }))
        continue;
      for (int input : node->inputs) values_[input].has_gradient = values_[input].trainable;
    }
  }

  std::vector<bool> wanted_by(const Node& node) const {
    const bool any =
        std::ranges::any_of(node.outputs, [&](int v) { return values_[v].has_gradient; });
    std::vector<bool> wanted;
    for (int input : node.inputs) wanted.push_back(any && values_[input].has_gradient);
    return wanted;
  }

  // All that a node's cost depends on, and nothing of its name.
  std::string form_of(const Node& node) const {
    std::string form = fmt::format("{} {} {}{}", node.op->name, describe(node.attrs),
                                   node.origin.recompute, node.origin.no_recompute);
    const std::vector<bool> wanted = wanted_by(node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      form += fmt::format(" {}{}{}", describe(ir_.type(node.inputs[i])),
                          values_[node.inputs[i]].source == DependsOn::kWeight,
                          static_cast<bool>(wanted[i]));
    }
    if (!node.marks) return form;
    for (const Sharding& sharding : node.marks->in_strategy)
      form += to_string(sharding.device_matrix());
    return form + to_string(node.marks->in_strategy) + to_string(node.marks->out_strategy);
  }

  std::vector<Repeat> make_parts() {
    std::unordered_map<std::string, int> numbers;
    std::vector<int> forms;
    for (int n : active_) {
      const auto [entry, is_new] = numbers.try_emplace(form_of(ir_.nodes[n]), numbers.size());
      if (is_new)
        graph_.profiles.push_back(profile_op(ir_, ir_.nodes[n], wanted_by(ir_.nodes[n]), options_));
      forms.push_back(entry->second);
    }
    std::vector<Repeat> repeats;
    if (active_.size() >= kFewestNodesToShare) repeats = find_repeats(forms);
    std::vector<int64_t> twin(active_.size(), -1);
    for (Repeat& repeat : repeats) {
      const int64_t period = repeat.period * (repeat.period <= kShortBlock ? 2 : 1);
      for (int64_t i = repeat.range.begin + period; i < repeat.range.end; ++i) twin[i] = i - period;
      repeat.range = {active_[repeat.range.begin], active_[repeat.range.end - 1] + 1};
    }
    graph_.part_of.assign(ir_.nodes.size(), -1);
    for (size_t i = 0; i < active_.size(); ++i) {
      int& part = graph_.part_of[active_[i]];
      part =
          twin[i] >= 0 ? graph_.part_of[active_[twin[i]]] : static_cast<int>(graph_.parts.size());
      if (twin[i] < 0) add_part(active_[i], graph_.profiles[forms[i]]);
      ++graph_.parts[part].copies;
    }
    graph_.repeated_nodes = static_cast<int>(active_.size() - graph_.parts.size());
    return repeats;
  }

  static Part::Kind kind_of(const Node& node, const OpProfile& profile) {
    if (node.op->is(kFree)) return Part::Kind::kView;
    if (node.op->is(kLookup)) return Part::Kind::kLookup;
    if (profile.forward.attention_flops > 0 || profile.forward.matmuls.size() > 1)
      return Part::Kind::kAttention;
    return profile.forward.matmuls.empty() ? Part::Kind::kLoops : Part::Kind::kMatmul;
  }

  void add_part(int n, const OpProfile& profile) {
    const Node& node = ir_.nodes[n];
    Part part{.node = n, .kind = kind_of(node, profile), .profile_op = &profile};
    const Rule& rule = profile.rule;
    if (part.kind == Part::Kind::kMatmul) part.matmul = matmul_indices(rule);
    for (int index = 0; index < std::ssize(rule.indices); ++index) {
      const auto has_it = [&](const Rule::Dims& dims) { return has_index(dims, index); };
      if (rule.indices[index].shardable && rule.indices[index].extent > 1 &&
          !profile.is_gathered_for_attention(index) && std::ranges::any_of(rule.inputs, has_it))
        add_new(part.options, AxisSharding{index});
    }
    for (int slot = 0; slot < std::ssize(node.inputs); ++slot) {
      const int input = node.inputs[slot];
      if (part.is_heavy() && part.weight < 0 && values_[input].source == DependsOn::kWeight &&
          slot < 2)
        part.weight = slot;
      const auto [batch, others] = sample_places(input);
      if (part.batch.index < 0)
        part.batch = sharding_at(rule, rule.inputs[slot], batch).value_or(AxisSharding());
      for (OperandSharding place : others) {
        add_new(part.sample_dims, index_at(rule, rule.inputs[slot], place));
        add_new(part.along_samples, sharding_at(rule, rule.inputs[slot], place));
      }
    }
    graph_.parts.push_back(std::move(part));
  }

  // Where the batch lies in a value, and where the inputs' other dimensions do. The last one of an
  // input of floats holds its features.
  std::pair<OperandSharding, std::vector<OperandSharding>> sample_places(int value) const {
    const Node& node = ir_.producer(value);
    std::vector<OperandSharding> others;
    if (is_input(node)) {
      const BatchAxis samples = samples_of_input(ir_, node);
      const auto batch = static_cast<int>(samples.dim);
      const TensorType& type = ir_.type(value);
      for (int dim = 0; dim + (is_float(type.dtype) ? 1 : 0) < std::ssize(type.shape); ++dim) {
        if (dim != batch) others.push_back({dim});
      }
      return {OperandSharding{batch, samples.outer}, others};
    }
    const int number = graph_.part_of[ir_.values[value].node];
    if (number < 0) return {};
    const Part& part = graph_.parts[number];
    const Rule::Dims& dims = part.rule().outputs[value - node.outputs[0]];
    for (AxisSharding sharding : part.sample_dims)
      others.push_back(place_of(part.rule(), dims, sharding));
    return {place_of(part.rule(), dims, part.batch), others};
  }

  void make_edges() {
    std::map<std::array<int, 4>, int> numbers;
    graph_.edges_into.resize(ir_.nodes.size());
    for (int n : active_) {
      const Node& node = ir_.nodes[n];
      for (int slot = 0; slot < std::ssize(node.inputs); ++slot) {
        const int input = node.inputs[slot];
        const int from = graph_.part_of[ir_.values[input].node];
        if (from < 0) continue;
        const int output = input - ir_.producer(input).outputs[0];
        const auto [entry, is_new] =
            numbers.try_emplace({from, output, graph_.part_of[n], slot}, numbers.size());
        if (is_new) {
          const std::vector<int>& all = readers_[input];
          const auto siblings =
              std::ranges::count_if(all, [&](int other) { return ir_.nodes[other].op == node.op; });
          graph_.edges.push_back({from, output, graph_.part_of[n], slot, 0,
                                  1 / static_cast<double>(all.size()),
                                  1 / static_cast<double>(siblings)});
        }
        ++graph_.edges[entry->second].copies;
        graph_.edges_into[n].push_back(entry->second);
      }
    }
  }

  ValueFacts& root_of(int value) { return values_[values_[value].root]; }

  void note_saved(int n) {
    const Node& node = ir_.nodes[n];
    const Part& part = graph_.parts[graph_.part_of[n]];
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      ValueFacts& facts = root_of(node.inputs[slot]);
      facts.saved |= part.profile_op->saves_input[slot];
      facts.for_weights |= part.profile_op->saves_input[slot] && part.weight >= 0;
      facts.library_reads |= part.is_heavy();
    }
    for (size_t k = 0; k < part.profile_op->saves_output.size(); ++k)
      root_of(node.outputs[k]).saved |= part.profile_op->saves_output[k];
  }

  OperandUse use_of(int value) const {
    const TensorType& type = ir_.type(value);
    auto width = static_cast<double>(size_of(type.dtype));
    if (is_float(type.dtype) && options_.precision == Precision::kFp64) width = 8;
    if (type.dtype == DType::kFloat32 && options_.precision == Precision::kBf16Mixed) width = 2;
    return {values_[value].source, static_cast<double>(element_count(type.shape)), width,
            values_[value].has_gradient};
  }

  bool runs_as_loops(int n) const {
    return graph_.part_of[n] >= 0 && !graph_.parts[graph_.part_of[n]].is_heavy();
  }

  void describe_uses(Part& part) {
    const Node& node = ir_.nodes[part.node];
    for (int input : node.inputs) {
      OperandUse& use = part.inputs.emplace_back(use_of(input));
      use.first = readers_[input][0] == part.node;
      use.fused = use.first && runs_as_loops(ir_.values[values_[input].root].node);
    }
    for (size_t k = 0; k < part.profile_op->saves_output.size(); ++k) {
      const int output = node.outputs[k];
      OperandUse& use = part.outputs.emplace_back(use_of(output));
      use.saved.fill(values_[output].saved);
      use.for_weights = values_[output].for_weights;
      use.fused =
          !values_[output].saved && !values_[output].library_reads && readers_[output].size() == 1;
    }
  }

  // What the planner's rule for rematerialisation asks of each value.
  std::vector<ActivationUse> activation_uses() const {
    std::vector<ActivationUse> uses;
    for (int value = 0; value < std::ssize(values_); ++value) {
      const auto& facts = values_[value];
      const int part = graph_.part_of[ir_.values[value].node];
      const OpProfile* profile = part < 0 ? nullptr : graph_.parts[part].profile_op;
      uses.push_back(
          {facts.root, facts.saved, facts.library_reads,
           profile == nullptr || profile->saved_bytes > 0 ? 0 : profile->pointwise_nodes});
    }
    return uses;
  }

  // Selective recomputation takes the generated nodes that lead from values that are saved anyway
  // to more such values.
  void choose_recomputed(Part& part, bool is_rematerialized) {
    const Node& node = ir_.nodes[part.node];
    ValueFacts& result = values_[node.outputs[0]];
    const bool is_cheap =
        part.kind == Part::Kind::kLoops && result.saved && node.op->assigned.empty() &&
        !node.origin.no_recompute && std::ranges::all_of(node.inputs, [&](int input) {
          return values_[input].source != DependsOn::kInput || root_of(input).saved ||
                 ir_.producer(values_[input].root).op->is(kSource);
        });
    part.recomputed = {is_rematerialized, node.origin.recompute || is_cheap};
    for (size_t level = 0; level < part.recomputed.size(); ++level) {
      for (OperandUse& use : part.outputs) use.saved[level] &= !part.recomputed[level];
    }
  }

  // A reshape may want a dimension sharded within blocks, and then its neighbours can do that too.
  void widen_options() {
    const auto offer = [](const Part& giver, const Rule::Dims& given, Part& taker,
                          const Rule::Dims& taken) {
      bool changed = false;
      for (AxisSharding sharding : std::vector(giver.options))
        changed |= add_new(taker.options, sharding_at(taker.rule(), taken,
                                                      place_of(giver.rule(), given, sharding)));
      return changed;
    };
    for (bool changed = true; std::exchange(changed, false);) {
      for (const Edge& edge : graph_.edges) {
        Part& from = graph_.parts[edge.from];
        Part& to = graph_.parts[edge.to];
        changed |= offer(from, from.rule().outputs[edge.output], to, to.rule().inputs[edge.slot]);
        changed |= offer(to, to.rule().inputs[edge.slot], from, from.rule().outputs[edge.output]);
      }
    }
  }

  SearchGraph& graph_;
  const Ir& ir_;
  const PlanOptions& options_;
  std::vector<std::vector<int>> readers_;
  std::vector<ValueFacts> values_;
  std::vector<int> active_;  // The nodes that compute activations.
};

}  // namespace

OperandSharding place_of(const Rule& rule, const Rule::Dims& dims, AxisSharding sharding) {
  if (sharding.index < 0) return {};
  for (size_t d = 0; d < dims.size(); ++d) {
    int64_t outer = sharding.outer;
    for (int index : dims[d]) {
      if (index == sharding.index) return {static_cast<int>(d), outer};
      outer *= rule.indices[index].extent;
    }
  }
  return {OperandSharding::kLacking};
}

SearchGraph search_graph_of(const Ir& graph, const std::vector<int>& outputs,
                            const PlanOptions& options) {
  EstimatedGraph estimated = graph_for_estimates(graph, outputs, options.optimizer.has_value());
  mark_sample_wise(*estimated.ir, trace_batch(*estimated.ir, graph.arrays));
  SearchGraph search_graph{.ir = estimated.ir,
                           .user_nodes = std::move(estimated.user_nodes),
                           .recognized = std::move(estimated.is_new)};
  search_graph.parameter_types = held_parameter_types(graph, options.precision);
  check_stages(*search_graph.ir);
  search_graph.marked_stages = static_cast<int>(marked_stages(*search_graph.ir).size());
  SearchGraphBuilder(search_graph, options).run(estimated.outputs[0]);
  return search_graph;
}

}  // namespace shardwright::internal
