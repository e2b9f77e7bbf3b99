#include "parallel/optimize/loss_gradient.h"

#include <algorithm>
#include <optional>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

constexpr ScheduleSlot kBackward{Phase::kBackward};

// The first backward nodes of a stage that need only generated kernels, and nothing from outside.
std::vector<int> opening_run(const SpmdGraph& spmd, int stage) {
  std::vector<int> run;
  const auto is_at_hand = [&](int input) {
    const SpmdValue& value = spmd.values[input];
    return value.ready < kBackward || std::binary_search(run.begin(), run.end(), value.node);
  };
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    const Node& node = spmd.nodes[n].node;
    if (node.origin.stage != stage || spmd.nodes[n].schedule_slot != kBackward) continue;
    if (!(is_generated(node) || spmd.nodes[n].free) || node.origin.recompute ||
        !node.op->overwritten.empty() ||
        !std::all_of(node.inputs.begin(), node.inputs.end(), is_at_hand)) {
      break;
    }
    run.push_back(n);
  }
  return run;
}

std::optional<int> stage_of_loss(const SpmdGraph& spmd) {
  const auto loss = std::find_if(spmd.ports.begin(), spmd.ports.end(),
                                 [](const SpmdPort& port) { return port.name == kLossOutput; });
  if (loss == spmd.ports.end()) return std::nullopt;
  return spmd.values[loss->value].stage;
}

}  // namespace

SpmdGraph advance_loss_gradient(SpmdGraph spmd, int virtual_stages) {
  const ScheduleSlot forward{Phase::kForward, virtual_stages - 1};
  const std::optional<int> stage = stage_of_loss(spmd);
  if (!stage) return spmd;
  std::vector<int> run = opening_run(spmd, *stage);
  while (!run.empty() && !comes_from(spmd.nodes[run.back()].node, kFusesWithGradient))
    run.pop_back();
  for (int n : run) {
    spmd.nodes[n].schedule_slot = forward;
    for (int output : spmd.nodes[n].node.outputs)
      spmd.values[output].ready = std::min(spmd.values[output].ready, forward);
  }
  return spmd;
}

}  // namespace shardwright::internal
