#include "parallel/sharding/zero.h"

#include <algorithm>
#include <numeric>

#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

bool is_update(const Node& node) {
  return node.origin.role == Role::kUpdate && node.origin.op == "Optimizer";
}

class StorageCutter {
 public:
  StorageCutter(Ir& ir, Assignment& assignment, int level, int group)
      : ir_(ir), assignment_(assignment), readers_(readers(ir)), level_(level), group_(group) {}

  void shard_parameter(int n) {
    const int value = ir_.nodes[n].outputs[0];
    const auto update = std::ranges::find_if(
        readers_[value], [&](int reader) { return is_update(ir_.nodes[reader]); });
    const bool trained = update != readers_[value].end();
    if ((!trained && level_ < 3) || is_stored_to(value) ||
        (trained && is_stored_to(ir_.nodes[*update].outputs[0]))) {
      return;
    }
    const TensorLayout usual = output_layout(*assignment_[n].rule, assignment_[n].sharding, 0);
    const AxisList axes = replica_axes(value, sharded_axes(usual));
    const std::optional<TensorLayout> layout =
        axes.empty() ? std::nullopt : shard_further(usual, axes);
    if (!layout) return;

    shard_weight(n, *layout);
    if (!trained) return;
    shard_output(*update, *layout);
    // Its state and its gradient; the rest are scalars.
    for (const int input : ir_.nodes[*update].inputs) {
      if (input == value || ir_.type(input).shape.empty()) continue;
      const int producer = ir_.values[input].node;
      shard_output(producer, *layout);
      if (ir_.nodes[producer].op->is(kSource)) continue;
      assignment_[producer].shard = {ZeroShard::Of::kGradient, axes};
      sharded_norm(input, *layout);
    }
  }

 private:
  bool is_stored_to(int value) const {
    return std::ranges::any_of(readers_[value], [&](int reader) {
      return !ir_.nodes[reader].op->overwritten.empty() && !is_update(ir_.nodes[reader]);
    });
  }

  // The axes that cut the first work on a weight but not the weight: those of its gradient's sum.
  AxisList replica_axes(int value, const AxisList& own) const {
    constexpr int kFurthest = 8;  // Through casts, views and the like.
    AxisList axes;
    for (int step = 0; step < kFurthest && axes.empty(); ++step) {
      if (readers_[value].empty() || ir_.nodes[readers_[value][0]].origin.role != Role::kForward)
        break;
      const int reader = readers_[value][0];
      const AxisList used = as_set(device_axes(axes_of(assignment_[reader].sharding)));
      axes = subtract(used, as_set(own)).value_or(AxisList());
      value = ir_.nodes[reader].outputs[0];
    }
    return nearest_axes(std::move(axes), group_);
  }

  void shard_operand(int n, const Rule::Dims& dims, const TensorLayout& layout) {
    for (size_t d = 0; d < dims.size(); ++d) assignment_[n].sharding[dims[d][0]] = layout.dims[d];
  }

  void shard_output(int n, const TensorLayout& layout) {
    shard_operand(n, assignment_[n].rule->outputs[0], layout);
  }

  // A cast to 16 bits is made of the shard, so that it is the narrow copy that is gathered.
  void shard_weight(int n, const TensorLayout& layout) {
    shard_output(n, layout);
    assignment_[n].shard.of = ZeroShard::Of::kWeight;
    for (const int reader : readers_[ir_.nodes[n].outputs[0]]) {
      Node& node = ir_.nodes[reader];
      if (node.origin.role != Role::kForward || node.constraint >= 0) continue;
      if (node.op->name == "Cast" && !is_free(ir_, node) &&
          node.origin.stage == ir_.nodes[n].origin.stage) {
        node.origin.recompute = false;
        shard_weight(reader, layout);
      } else if (level_ == 3) {
        recompute_views(reader);
      }
    }
  }

  // If the backward pass read the forward pass's view, it would keep the gathered weight.
  void recompute_views(int n) {
    Node& node = ir_.nodes[n];
    if (node.origin.role != Role::kForward || !is_free(ir_, node)) return;
    node.origin.recompute = true;
    node.origin.segment = -1;
    for (const int reader : readers_[node.outputs[0]]) recompute_views(reader);
  }

  // The gradient's squares, and their sum.
  void sharded_norm(int value, const TensorLayout& layout) {
    for (const int reader : readers_[value]) {
      const Node& node = ir_.nodes[reader];
      if (node.origin.role != Role::kOptimizer) continue;
      shard_operand(reader, assignment_[reader].rule->inputs[0], layout);
      if (ir_.type(node.outputs[0]).shape == ir_.type(value).shape)
        sharded_norm(node.outputs[0], layout);
    }
  }

  Ir& ir_;
  Assignment& assignment_;
  std::vector<std::vector<int>> readers_;
  int level_;
  int group_;
};

}  // namespace

AxisList nearest_axes(AxisList axes, int group) {
  if (group == 0 || axes.empty()) return axes;
  std::ranges::sort(axes, std::greater(), &Axis::stride);
  const int64_t count = block_count(axes);
  const auto parts = take_prefix(axes, count / std::gcd<int64_t>(count, group));
  return parts ? parts->second : AxisList();
}

void shard_storage(Ir& ir, Assignment& assignment, int level, int group) {
  StorageCutter cutter(ir, assignment, level, group);
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    if (ir.nodes[n].op->name == "Parameter") cutter.shard_parameter(n);
  }
}

}  // namespace shardwright::internal
