#include "parallel/optimize/loss_gradient.h"

#include <algorithm>
#include <optional>

#include "core/op/op.h"
#include "kernels/program.h"

namespace shardwright::internal {
namespace {

constexpr Moment kBackward{Phase::kBackward};

// The first backward nodes of a stage that need only generated kernels, and nothing from outside.
std::vector<int> opening_run(const Spread& spread, int stage) {
  std::vector<int> run;
  const auto is_at_hand = [&](int input) {
    const SpreadValue& value = spread.values[input];
    return value.ready < kBackward || std::binary_search(run.begin(), run.end(), value.node);
  };
  for (int n = 0; n < std::ssize(spread.nodes); ++n) {
    const Node& node = spread.nodes[n].node;
    if (node.origin.stage != stage || spread.nodes[n].moment != kBackward) continue;
    if (!(is_generated(node) || spread.nodes[n].free) || node.origin.recompute ||
        !node.op->overwritten.empty() ||
        !std::all_of(node.inputs.begin(), node.inputs.end(), is_at_hand)) {
      break;
    }
    run.push_back(n);
  }
  return run;
}

std::optional<int> stage_of_loss(const Spread& spread) {
  const auto loss = std::find_if(spread.ports.begin(), spread.ports.end(),
                                 [](const SpreadPort& port) { return port.name == kLossOutput; });
  if (loss == spread.ports.end()) return std::nullopt;
  return spread.values[loss->value].stage;
}

// A weight that is gathered for each pass would be there twice, and so would a recomputed result.
bool is_worth_delaying(const Spread& spread, const Node& product) {
  const SpreadValue& result = spread.values[product.outputs[0]];
  const Shape shape = local_shape(result.layout, {});
  if (!product.body || product.origin.recompute || shape.size() < 2 || shape.back() == 0)
    return false;
  const int64_t rows = element_count(shape) / shape.back();
  const auto is_gathered = [&](int value) {
    for (int n = spread.values[value].node; n >= 0;) {
      const SpreadNode& node = spread.nodes[n];
      if (!node.free || node.node.inputs.empty()) return spread.paced.contains(node.transfer);
      n = spread.values[node.node.inputs[0]].node;
    }
    return false;
  };
  return rows_in_chunk(rows, shape.back(), result.dtype) < rows &&
         shape.back() == global_shape(result.layout).back() &&
         std::none_of(product.inputs.begin(), product.inputs.end(), is_gathered);
}

}  // namespace

void delay_last_product(Spread& spread, int rounds) {
  const Moment forward{Phase::kForward, rounds - 1};
  const std::optional<int> stage = stage_of_loss(spread);
  const auto is_forward = [&](const SpreadNode& node) {
    return node.moment == forward && node.node.origin.stage == stage;
  };
  const auto last = std::find_if(spread.nodes.rbegin(), spread.nodes.rend(), [&](const auto& node) {
    return is_forward(node) && !node.free && node.transfer < 0 && !is_generated(node.node);
  });
  if (last == spread.nodes.rend() || !is_worth_delaying(spread, last->node)) return;
  const auto first = std::prev(last.base());
  const auto leaves = [&](const SpreadNode& node) {
    return is_forward(node) && spread.values[node.node.outputs[0]].stage != stage;
  };
  if (std::any_of(first, spread.nodes.end(), leaves)) return;
  for (auto node = first; node != spread.nodes.end(); ++node) {
    if (!is_forward(*node)) continue;
    node->moment = kBackward;
    for (int output : node->node.outputs)
      spread.values[output].ready = std::max(spread.values[output].ready, kBackward);
  }
}

void advance_loss_gradient(Spread& spread, int rounds) {
  const Moment forward{Phase::kForward, rounds - 1};
  const std::optional<int> stage = stage_of_loss(spread);
  if (!stage) return;
  std::vector<int> run = opening_run(spread, *stage);
  while (!run.empty() && spread.nodes[run.back()].node.origin.op != "CrossEntropy") run.pop_back();
  for (int n : run) {
    spread.nodes[n].moment = forward;
    for (int output : spread.nodes[n].node.outputs)
      spread.values[output].ready = std::min(spread.values[output].ready, forward);
  }
}

}  // namespace shardwright::internal
