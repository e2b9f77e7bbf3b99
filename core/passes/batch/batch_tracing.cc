// A trace starts with each row of an input as a sample, and counts the places where samples meet.
// Each such place may suggest larger samples, made of several rows, that would stay apart there.
// The suggestions are traced in turn, and the one with the fewest meetings wins, or of those
// the one with the most samples.
#include "core/passes/batch/batch_tracing.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/passes/batch/sample_slices.h"

namespace shardwright::internal {
namespace {

constexpr size_t kMostTraces = 16;

// What a value has of the batch.
struct ValueSamples {
  BatchAxis axis;
  bool pooled = false;  // It has no samples, and depends on all of them, as their mean does.

  auto operator<=>(const ValueSamples&) const = default;
};

// Suggests that wherever there are outer x size x inner samples, they be taken as `size` groups.
using Grouping = BatchAxis;

struct Meetings {
  int count = 0;
  std::vector<Grouping> suggestions = {};

  void suggest(int64_t outer, int64_t size, int64_t inner) {
    const Grouping grouping = {0, outer, size, inner};
    if (size > 1 && outer * inner > 1 && std::ranges::count(suggestions, grouping) == 0)
      suggestions.push_back(grouping);
  }
  void add(const Meetings& more) {
    count += more.count;
    for (const Grouping& each : more.suggestions) suggest(each.outer, each.size, each.inner);
  }
};

// The trace of one node.
struct NodeTrace {
  BatchAxes outputs;
  Meetings meetings = {};
  bool sample_wise = false;
  std::optional<SampleLookup> lookup = std::nullopt;
};

struct GraphTrace {
  std::vector<ValueSamples> values;
  Meetings meetings = {};
  std::map<int, SampleWise> nodes = {};
};

// A reshape has spread the samples over several dimensions, and any one of those could do.
void suggest_for_reshape(const BatchAxis& axis, const Shape& from, const Shape& to,
                         Meetings& meetings) {
  const int64_t first = element_count({from.begin(), from.begin() + axis.dim}) * axis.outer;
  int64_t end = 1;
  int64_t outer = 1;
  for (const int64_t extent : to) {
    end *= extent;
    if (end % first != 0) continue;
    const int64_t covered = std::gcd(end / first, axis.size);
    meetings.suggest(outer, covered / outer, axis.size / covered);
    outer = covered;
  }
}

void suggest_for_slice(const Node& node, const Types& types, const BatchAxes& inputs,
                       Meetings& meetings) {
  const BatchAxis axis = *std::ranges::find_if(inputs, &BatchAxis::operator bool);
  // The largest number of rows of which every part has a whole number.
  int64_t rows = axis.period();
  if (node.op->is(Movement::kConcat)) {
    for (const TensorType& part : types) rows = std::gcd(rows, part.shape[axis.dim]);
  } else if (const auto step = attr<int64_t>(node.attrs, "step"); step > 1) {
    const int64_t inner = step / std::gcd(step, axis.inner);
    if (axis.size % inner == 0) meetings.suggest(1, axis.size / inner, inner);
    return;
  } else {
    for (const char* name : {"start", "length", "size"}) {
      if (node.attrs.contains(name)) rows = std::gcd(rows, attr<int64_t>(node.attrs, name));
    }
  }
  for (const BatchAxis& part : inputs) {
    if (!part || rows % part.inner != 0) continue;
    const int64_t size = std::gcd(rows / part.inner, part.size);
    meetings.suggest(part.size / size, size, 1);
  }
}

// Two operands have samples in one index, and those of `coarse` may be groups of those of `fine`.
void suggest_agreement(const BatchAxis& fine, const BatchAxis& coarse, Meetings& meetings) {
  if (fine.dim == coarse.dim && coarse.outer % fine.outer == 0 && coarse.inner % fine.inner == 0)
    meetings.suggest(coarse.outer / fine.outer, coarse.size, coarse.inner / fine.inner);
}

NodeTrace follow_rule(const Rule& rule, const BatchAxes& inputs) {
  NodeTrace step;
  BatchAxis index;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (!inputs[slot]) continue;
    const BatchAxis own = in_indices(rule, rule.inputs[slot], inputs[slot]);
    if (!index) index = own;
    if (own && own == index) continue;
    ++step.meetings.count;
    if (!own) continue;
    suggest_agreement(own, index, step.meetings);
    suggest_agreement(index, own, step.meetings);
  }
  for (const Rule::Dims& output : rule.outputs)
    step.outputs.push_back(in_operand(rule, output, index));
  return step;
}

class BatchTracer {
 public:
  // Look-ups are matched only in a graph whose constants are given.
  explicit BatchTracer(const Constants* constants) : constants_(constants) {}

  // `values` has the samples of the graph's inputs. Unless `rewrites`, its nodes will run as they
  // are, so only their own rules count.
  GraphTrace run(const Ir& ir, std::vector<ValueSamples> values, bool rewrites,
                 bool is_whole_graph) {
    values.resize(ir.values.size());
    GraphTrace trace{std::move(values)};
    for (int n = 0; n < std::ssize(ir.nodes); ++n) {
      const Node& node = ir.nodes[n];
      if (node.inputs.empty() || starts_batch(node)) continue;
      BatchAxes inputs;
      bool pooled = false;
      for (const int input : node.inputs) {
        inputs.push_back(trace.values[input].axis);
        pooled |= trace.values[input].pooled;
      }
      if (std::ranges::none_of(inputs, &BatchAxis::operator bool)) {
        for (const int output : node.outputs) trace.values[output].pooled = pooled;
        continue;
      }
      const NodeTrace step = is_whole_graph && looks_up_along_batch(ir, node, inputs)
                                 ? follow_lookup(ir, node, inputs)
                                 : remembered(ir, node, inputs, rewrites);
      trace.meetings.add(step.meetings);
      trace.meetings.count += pooled ? 1 : 0;
      for (size_t k = 0; k < node.outputs.size(); ++k)
        trace.values[node.outputs[k]] = {step.outputs[k], !step.outputs[k]};
      if (step.sample_wise)
        trace.nodes[n] = {step.lookup ? step.lookup->inputs : inputs, step.outputs, step.lookup};
    }
    return trace;
  }

  GraphTrace run_parts(const Ir& parts, const BatchAxes& inputs, bool rewrites) {
    std::vector<ValueSamples> values;
    for (const BatchAxis& axis : inputs) values.push_back({axis});
    return run(parts, std::move(values), rewrites, /*is_whole_graph=*/false);
  }

 private:
  NodeTrace follow_lookup(const Ir& ir, const Node& node, const BatchAxes& inputs) {
    if (const auto lookup = match_sample_lookup(ir, *constants_, node, inputs))
      return {{lookup->output}, {}, true, lookup};
    NodeTrace step = remembered(ir, node, inputs, /*rewrites=*/false);
    step.meetings.count = std::max(step.meetings.count, 1);
    // The table's rows may go in groups, one for each id, or the ids in groups, one for each
    // sample.
    const auto suggest_groups = [&](int64_t rows, int64_t groups) {
      if (groups == 0 || rows % groups != 0) return;
      step.meetings.suggest(rows / groups, groups, 1);
      step.meetings.suggest(1, groups, rows / groups);
    };
    for (const int64_t size : ir.type(node.inputs[1]).shape) suggest_groups(inputs[0].size, size);
    suggest_groups(inputs[1].size, inputs[0].size);
    return step;
  }

  // Layers repeat, so most nodes have been followed before.
  const NodeTrace& remembered(const Ir& ir, const Node& node, const BatchAxes& inputs,
                              bool rewrites) {
    std::vector<Shape> shapes;
    for (const int input : node.inputs) shapes.push_back(ir.type(input).shape);
    const auto known = steps_.find(std::tie(node.op, rewrites, inputs, shapes, node.attrs));
    if (known != steps_.end()) return known->second;
    NodeTrace step = follow(ir, node, inputs, rewrites);
    return steps_[{node.op, rewrites, inputs, shapes, node.attrs}] = std::move(step);
  }

  NodeTrace follow(const Ir& ir, const Node& node, const BatchAxes& inputs, bool rewrites) {
    const Types types = ir.types(node.inputs);
    if (node.op->is(Movement::kReshape)) {
      const Shape& to = ir.type(node.outputs[0]).shape;
      NodeTrace step{{reshaped(inputs[0], types[0].shape, to)}};
      if (step.outputs[0] || element_count(to) == 0) return step;
      ++step.meetings.count;
      suggest_for_reshape(inputs[0], types[0].shape, to, step.meetings);
      return step;
    }
    if (rewrites && slices_along_batch(ir, node, inputs)) {
      NodeTrace step{{axis_after_slicing(*node.op, node.attrs, types, inputs)}};
      step.sample_wise = static_cast<bool>(step.outputs[0]);
      if (step.sample_wise) return step;
      ++step.meetings.count;
      suggest_for_slice(node, types, inputs, step.meetings);
      return step;
    }
    if (!node.op->decomposes() || node.op->rule_fn || node.op->node_rule_fn)
      return follow_rule(rule_of(ir, node), inputs);

    rewrites &= node.op->moves_elements();
    const Decomposed parts = decompose_alone(*node.op, types, node.attrs);
    const GraphTrace inside = run_parts(*parts.ir, inputs, rewrites);
    NodeTrace step{.meetings = inside.meetings};
    for (const int output : parts.outputs) step.outputs.push_back(inside.values[output].axis);
    step.sample_wise =
        rewrites && inside.meetings.count == 0 &&
        (!inside.nodes.empty() || follow_rule(rule_of(ir, node), inputs).outputs != step.outputs);
    return step;
  }

  const Constants* constants_;
  std::map<std::tuple<const Op*, bool, BatchAxes, std::vector<Shape>, Attrs>, NodeTrace,
           std::less<>>
      steps_;
};

// For each node that starts a batch, where its samples are.
using InputAxes = std::map<int, BatchAxis>;

InputAxes rows_of_inputs(const Ir& ir) {
  InputAxes axes;
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    const Node& node = ir.nodes[n];
    const int64_t dim = starts_batch(node) ? attr<int64_t>(node.attrs, "batch_dim") : -1;
    if (dim >= 0 && ir.type(node.outputs[0]).shape[dim] > 1)
      axes[n] = {dim, 1, ir.type(node.outputs[0]).shape[dim], 1};
  }
  return axes;
}

int64_t sample_count(const InputAxes& axes) {
  int64_t count = 0;
  for (const auto& [node, axis] : axes) count += axis.size;
  return count;
}

InputAxes regrouped(InputAxes axes, const Grouping& grouping) {
  for (auto& [node, axis] : axes) {
    if (axis.size == grouping.extent())
      axis = {axis.dim, axis.outer * grouping.outer, grouping.size, grouping.inner * axis.inner};
  }
  return axes;
}

}  // namespace

BatchTrace trace_batch(const Ir& ir, const Constants& constants) {
  BatchTracer tracer(&constants);
  std::vector<InputAxes> candidates = {rows_of_inputs(ir)};
  BatchTrace best;
  std::pair<int, int64_t> least = {std::numeric_limits<int>::max(), 0};  // Meetings, -samples.
  for (size_t c = 0; c < std::min(candidates.size(), kMostTraces); ++c) {
    const int64_t samples = sample_count(candidates[c]);
    if (std::pair(0, -samples) >= least) continue;
    std::vector<ValueSamples> values(ir.values.size());
    for (const auto& [node, axis] : candidates[c]) values[ir.nodes[node].outputs[0]] = {axis};
    GraphTrace trace =
        tracer.run(ir, std::move(values), /*rewrites=*/true, /*is_whole_graph=*/true);
    for (const Grouping& grouping : trace.meetings.suggestions) {
      InputAxes next = regrouped(candidates[c], grouping);
      if (std::ranges::count(candidates, next) == 0) candidates.push_back(std::move(next));
    }
    if (std::pair(trace.meetings.count, -samples) >= least) continue;
    least = {trace.meetings.count, -samples};
    best = {std::move(trace.nodes), candidates[c], trace.meetings.count};
    for (const ValueSamples& value : trace.values) {
      best.axes.push_back(value.axis);
      best.pooled.push_back(value.pooled);
    }
  }
  std::erase_if(best.grouped_inputs,
                [](const auto& input) { return input.second.size == input.second.extent(); });
  return best;
}

std::map<int, SampleWise> trace_parts(const Ir& parts, const BatchAxes& inputs) {
  return BatchTracer(nullptr).run_parts(parts, inputs, /*rewrites=*/true).nodes;
}

}  // namespace shardwright::internal
