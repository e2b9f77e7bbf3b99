#include "tests/parallel/random_marks.h"

#include <set>

#include "core/graph/primitive.h"
#include "core/op/op.h"
#include "core/op/rule.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::testing {
namespace {

using internal::Rule;

const std::vector<std::string> kAxes = {"a", "b", "c"};

// For each index, the axes of a three-axis device matrix that shard it. Only an index that is a
// whole dimension somewhere is sharded, as then the strategy says plainly how, or a convolution's
// groups.
std::vector<std::vector<int>> random_axes(const Rule& rule, const std::vector<Rule::Dims>& operands,
                                          bool has_groups, Dice& dice) {
  std::vector<int> candidates;
  for (const Rule::Dims& dims : operands) {
    for (const std::vector<int>& indices : dims) {
      const bool is_inner =
          indices.size() == 2 && rule.indices[indices[0]].shardable && operands.size() == 3;
      if ((indices.size() == 1 || is_inner) && rule.indices[indices.back()].shardable)
        candidates.push_back(indices.back());
      if (has_groups && indices.size() == 2) candidates.push_back(indices[0]);
    }
  }
  std::vector<int> order = {0, 1, 2};
  dice.shuffle(order);
  std::vector<std::vector<int>> axes(rule.indices.size());
  for (int axis : order) {
    if (!candidates.empty() && dice.chance(85)) axes[dice.pick(candidates)].push_back(axis);
  }
  return axes;
}

Strategy random_strategy(const Rule& rule, const std::vector<Rule::Dims>& operands, int ranks,
                         Dice& dice, bool has_groups = false) {
  const Shape matrix = dice.factors(dice.chance(80) ? ranks : dice.divisor(ranks), 3);
  const auto axes = random_axes(rule, operands, has_groups, dice);
  const bool named = dice.chance(50);
  Strategy strategy;
  for (const Rule::Dims& dims : operands) {
    Shape counts(dims.size(), 1);
    std::vector<Layout::Names> names(dims.size(), "None");
    for (size_t d = 0; d < dims.size(); ++d) {
      for (int index : dims[d]) {
        for (int axis : axes[index]) {
          counts[d] *= matrix[axis];
          names[d].names.push_back(kAxes[axis]);
        }
      }
    }
    strategy.push_back(named ? Layout(matrix, kAxes)(names) : Sharding(counts));
  }
  return strategy;
}

// Shards of a convolution's channels are read as shards of its groups first, so many draws mean
// something other than what was drawn, and are refused. Those are drawn again.
Strategy convolution_strategy(const internal::Ir& ir, const internal::Node& node, const Rule& rule,
                              int ranks, Dice& dice) {
  while (true) {
    Strategy strategy = random_strategy(rule, rule.inputs, ranks, dice, /*has_groups=*/true);
    try {
      internal::sharding_of_strategy(ir, node, rule, strategy, ranks);
      return strategy;
    } catch (const PlanError&) {
      continue;
    }
  }
}

void shard_randomly(const internal::Ir& ir, const internal::Node& node, const Primitive& primitive,
                    int ranks, Dice& dice) {
  const Rule rule = rule_of(ir, node);
  const Strategy in =
      node.op->name.starts_with("Conv")
          ? convolution_strategy(ir, node, rule, ranks, dice)
          : random_strategy(rule, node.inputs.empty() ? rule.outputs : rule.inputs, ranks, dice);
  Strategy out;
  for (size_t k = 0; k + node.op->saved < node.outputs.size(); ++k) {
    Rule any;
    any.outputs.emplace_back();
    for (int64_t size : ir.type(node.outputs[k]).shape) any.outputs[0].push_back({any.add(size)});
    out.push_back(random_strategy(any, any.outputs, ranks, dice)[0]);
  }
  primitive.shard(in, dice.chance(25) ? out : Strategy());
}

}  // namespace

void mark_randomly(const Tensor& loss, int devices, Dice& dice) {
  const auto& ir = internal::TensorAccess::ir(loss);
  std::set<int> live = {ir->values[internal::TensorAccess::value(loss)].node};
  for (auto n = live.rbegin(); n != live.rend(); ++n) {
    for (int input : ir->nodes[*n].inputs) live.insert(ir->values[input].node);
  }
  const int64_t count = std::ssize(live);
  int64_t stages = dice.chance(50) ? 1 : dice.divisor(devices);
  if (stages > count) stages = 1;
  const auto shard_percent = static_cast<int>(dice.pick<int>({0, 10, 30, 60, 100}));
  const auto recompute_percent = static_cast<int>(dice.pick<int>({0, 0, 30, 100}));

  // Stages rise with the order of the nodes, so no edge goes back.
  int64_t place = 0;
  int64_t last_marked = -1;
  for (int n : live) {
    const Primitive primitive = internal::PrimitiveAccess::of(ir->nodes[n]);
    const int64_t stage = place++ * stages / count;
    if (stages > 1 && (stage != last_marked || dice.chance(30)))
      primitive.set_stage(static_cast<int>(last_marked = stage));
    if (dice.chance(recompute_percent)) primitive.recompute();
    if (dice.chance(shard_percent))
      shard_randomly(*ir, ir->nodes[n], primitive, static_cast<int>(devices / stages), dice);
  }
}

}  // namespace shardwright::testing
