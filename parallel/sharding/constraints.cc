#include "parallel/sharding/constraints.h"

#include <fmt/format.h>

#include "core/graph/marks.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::internal {

Constrained constrain_marks(Ir ir, int stage_ranks) {
  Constrained result;
  Rewriter rewriter(ir);
  const auto constraint = [&](NodeSharding sharding) {
    result.constraints.push_back(std::move(sharding));
    return static_cast<int>(result.constraints.size()) - 1;
  };
  const auto constrained_identity = [&](const Tensor& x, const TensorLayout& layout, Attrs attrs) {
    Node identity{.op = &builtin_op("Identity"),
                  .attrs = std::move(attrs),
                  .constraint = constraint(layout.dims)};
    return rewriter.reapply(std::move(identity), {x})[0];
  };

  const auto is_sharded = [](const Node& node) {
    return node.marks && !node.marks->in_strategy.empty();
  };
  // A strategy is read beside its node's inputs, which must stay until then.
  const bool any_is_sharded = std::any_of(ir.nodes.begin(), ir.nodes.end(), is_sharded);
  for (Node& node : ir.nodes) {
    if (!is_sharded(node)) {
      any_is_sharded ? rewriter.keep(node) : rewriter.take(std::move(node), ir.values);
      continue;
    }
    const Marks& marks = *node.marks;
    const Rule rule = rule_of(ir, node);
    const NodeSharding sharding =
        sharding_of_strategy(ir, node, rule, marks.in_strategy, stage_ranks);
    const int64_t used = block_count(axes_of(sharding));
    if (used < stage_ranks && !node.op->is(kSource) && !marks.searched) {
      result.warnings.push_back(
          fmt::format("{}: the strategy {} uses {} of {} devices, so its work is done {} times",
                      describe(node.origin), to_string(marks.in_strategy), used, stage_ranks,
                      stage_ranks / used));
    }

    Tensors inputs = rewriter.begin(node);
    if (node.op->decomposes()) {
      for (size_t i = 0; i < inputs.size(); ++i)
        inputs[i] = constrained_identity(inputs[i], input_layout(rule, sharding, i), {});
    } else {
      node.constraint = constraint(sharding);
    }
    Tensors outputs = rewriter.copy(node, inputs);
    if (!marks.out_strategy.empty()) {
      const auto layouts =
          layouts_of_out_strategy(ir, node, rule, sharding, marks.out_strategy, stage_ranks);
      for (size_t k = 0; k < layouts.size(); ++k)
        outputs[k] = constrained_identity(outputs[k], layouts[k], {{"out", true}});
    }
    rewriter.replace(node, outputs);
  }
  result.graph = rewriter.finish();
  return result;
}

}  // namespace shardwright::internal
