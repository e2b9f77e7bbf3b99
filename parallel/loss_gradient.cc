#include "parallel/loss_gradient.h"

#include <algorithm>

#include "core/op.h"

namespace shardwright::internal {
namespace {

constexpr Moment kForward{Phase::kForward};
constexpr Moment kBackward{Phase::kBackward};

bool may_advance(const Spread& spread, const SpreadNode& spread_node) {
  const Node& node = spread_node.node;
  const bool is_generated =
      node.body && !node.op->is(kMatrix) && !node.op->is(kLookup) && node.op->name != "Product";
  return (is_generated || spread_node.free) && !node.origin.recompute &&
         node.op->overwritten.empty() &&
         std::all_of(node.inputs.begin(), node.inputs.end(),
                     [&](int input) { return spread.values[input].ready <= kForward; });
}

}  // namespace

void advance_loss_gradient(Spread& spread) {
  const auto loss = std::find_if(spread.ports.begin(), spread.ports.end(),
                                 [](const SpreadPort& port) { return port.name == kLossOutput; });
  if (loss == spread.ports.end()) return;
  const int stage = spread.values[loss->value].stage;
  for (SpreadNode& node : spread.nodes) {
    if (node.node.origin.stage != stage || node.moment != kBackward) continue;
    if (!may_advance(spread, node)) return;
    node.moment = kForward;
    for (int output : node.node.outputs)
      spread.values[output].ready = std::min(spread.values[output].ready, kForward);
  }
}

}  // namespace shardwright::internal
