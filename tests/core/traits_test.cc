// Passes read the attributes that an op's traits promise, so the declarations must keep their word.
#include <gmock/gmock.h>

#include <algorithm>

#include "core/graph/graph.h"
#include "core/op/catalog.h"
#include "core/ops/ops.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

bool has_attribute(const Op& op, const std::string& name) {
  const std::vector<Parameter> settings = parse_parameters(op.settings_text);
  return op.defaults.contains(name) || std::ranges::count(settings, name, &Parameter::target) > 0;
}

TEST(Traits, AUsersOpHasTheAttributesThatItsTraitsPromise) {
  for (const Op& op : builtin_ops()) {
    if (op.doc_text.empty()) continue;  // The planner's own ops do not list their attributes.
    const std::vector<std::pair<bool, std::string>> promises = {
        {op.is(kCasts), "dtype"},
        {op.is(kDropsOut), "p"},
        {op.is(kFusedAttention), "causal"},
        {op.is(Movement::kReshape) || op.is(Movement::kBroadcast), "shape"},
        {op.is(Movement::kTranspose) || op.is(Batching::kTranspose), "order"},
        {op.is(Movement::kSlice), "step"},
        {op.is(Movement::kFlip) || op.is(Batching::kAlongAxes), "axes"},
        {op.is(Movement::kConcat) || op.is(Batching::kAlongAxis), "axis"},
        {!op.is(IndexedAccess::kNone), "axis"},
        {op.is(Arithmetic::kWrapIndex), "size"},
        {op.is(Batching::kMatmul), "transpose_a"},
        {op.is(Batching::kLoss), "reduction"}};
    for (const auto& [is_promised, name] : promises)
      EXPECT_TRUE(!is_promised || has_attribute(op, name)) << op.name << " lacks " << name;
  }
}

TEST(Traits, ThePartsAndTheGradientOfANodeComeFromTheUsersOp) {
  const Graph graph;
  const Tensor logits = ops::tanh(graph.parameter("w", {4, 3}, init::ones()));
  const Tensor loss = ops::cross_entropy(logits, graph.input("targets", {4}, DType::kInt64));
  const std::shared_ptr<Ir>& ir = GraphAccess::ir(graph);
  differentiate(ir, TensorAccess::value(loss));
  const Rewritten parts = decompose_composites(*ir);
  int backward = 0;
  for (const Node& node : parts.ir->nodes) {
    const bool is_of_loss = comes_from(node, kFusesWithGradient);
    EXPECT_EQ(is_of_loss, node.origin.op == "CrossEntropy") << describe(node.origin);
    backward += is_of_loss && node.origin.role == Role::kBackward ? 1 : 0;
  }
  EXPECT_GT(backward, 0);
}

}  // namespace
}  // namespace shardwright::internal
