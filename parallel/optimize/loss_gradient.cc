#include "parallel/optimize/loss_gradient.h"

#include <algorithm>
#include <optional>

#include "core/op/op.h"
#include "kernels/program.h"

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

bool is_worth_delaying(const SpmdGraph& spmd, const Node& matmul) {
  const SpmdValue& result = spmd.values[matmul.outputs[0]];
  const Shape shape = local_shape(result.layout, {});
  if (!matmul.body || shape.size() < 2 || shape.back() == 0) return false;
  const int64_t rows = element_count(shape) / shape.back();
  const auto is_gathered = [&](int value) {
    for (int n = spmd.values[value].node; n >= 0;) {
      const SpmdNode& node = spmd.nodes[n];
      if (!node.free || node.node.inputs.empty()) return spmd.paced.contains(node.transfer);
      n = spmd.values[node.node.inputs[0]].node;
    }
    return false;
  };
  const HeadMatmul head{.rows = rows,
                        .columns = shape.back(),
                        .dtype = result.dtype,
                        .shards_columns = shape.back() != global_shape(result.layout).back(),
                        .is_recomputed = matmul.origin.recompute,
                        .gathers_operand = std::ranges::any_of(matmul.inputs, is_gathered)};
  return head_chunk_rows(head) < rows;
}

}  // namespace

// A weight that is gathered for each pass would be in memory twice, and so would a recomputed
// result.
int64_t head_chunk_rows(const HeadMatmul& head) {
  if (head.shards_columns || head.is_recomputed || head.gathers_operand) return head.rows;
  return rows_in_chunk(head.rows, head.columns, head.dtype);
}

SpmdGraph delay_last_matmul(SpmdGraph spmd, int virtual_stages) {
  const ScheduleSlot forward{Phase::kForward, virtual_stages - 1};
  const std::optional<int> stage = stage_of_loss(spmd);
  const auto is_forward = [&](const SpmdNode& node) {
    return node.schedule_slot == forward && node.node.origin.stage == stage;
  };
  const auto last = std::find_if(spmd.nodes.rbegin(), spmd.nodes.rend(), [&](const auto& node) {
    return is_forward(node) && !node.free && node.transfer < 0 && !is_generated(node.node);
  });
  if (last == spmd.nodes.rend() || !is_worth_delaying(spmd, last->node)) return spmd;
  const auto first = std::prev(last.base());
  const auto leaves = [&](const SpmdNode& node) {
    return is_forward(node) && spmd.values[node.node.outputs[0]].stage != stage;
  };
  if (std::any_of(first, spmd.nodes.end(), leaves)) return spmd;
  for (auto node = first; node != spmd.nodes.end(); ++node) {
    if (!is_forward(*node)) continue;
    node->schedule_slot = kBackward;
    for (int output : node->node.outputs)
      spmd.values[output].ready = std::max(spmd.values[output].ready, kBackward);
  }
  return spmd;
}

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
