#include "parallel/sharding/zero.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

// The gradient that each trained parameter's update reads, by the parameter's name.
std::map<std::string_view, int> gradients_by_parameter(const Ir& ir) {
  std::map<std::string_view, int> gradients;
  for (const Node& node : ir.nodes) {
    if (node.origin.role != Role::kUpdate || !node.origin.from_optimizer) continue;
    for (const int input : node.inputs) {
      if (ir.producer(input).origin.role == Role::kBackward) gradients[node.origin.name] = input;
    }
  }
  return gradients;
}

class StorageSharder {
 public:
  StorageSharder(ShardedIr& graph, Zero zero)
      : ir_(graph.ir),
        assignment_(graph.assignment),
        zero_(zero),
        readers_(readers(ir_)),
        gradients_(gradients_by_parameter(ir_)),
        resharded_(ir_.values.size()) {}

  void shard_parameter(int n) {
    const int value = ir_.nodes[n].outputs[0];
    if (is_written_by_graph(value)) return;
    const auto gradient = gradients_.find(ir_.nodes[n].origin.name);
    const bool trained = gradient != gradients_.end();
    const TensorLayout usual = output_layout(*assignment_[n].rule, assignment_[n].sharding, 0);
    const AxisList axes = zero_.sharding_axes(replica_axes(value, sharded_axes(usual)), trained);
    const std::optional<TensorLayout> layout =
        axes.empty() ? std::nullopt : shard_further(usual, axes);
    if (!layout) return;

    shard_weight(n, *layout);
    if (!trained) return;
    const int producer = ir_.values[gradient->second].node;
    constrain(producer, *layout);
    assignment_[producer].shard = {ZeroShard::Of::kGradient, axes};
  }

  // The nodes after the backward pass whose shardings derive from a layout that has changed.
  std::vector<int> dependent_nodes() {
    const auto has_changed = [&](int value) { return value >= 0 && resharded_[value]; };
    std::vector<int> nodes;
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) {
      const Node& node = ir_.nodes[n];
      if (node.origin.role <= Role::kBackward ||
          !(has_changed(node.like) || std::ranges::any_of(node.inputs, has_changed)))
        continue;
      nodes.push_back(n);
      for (const int output : node.outputs) resharded_[output] = !ir_.type(output).shape.empty();
    }
    return nodes;
  }

 private:
  bool is_written_by_graph(int value) const {
    return std::ranges::any_of(readers_[value], [&](int reader) {
      return !ir_.nodes[reader].op->overwritten.empty() && !ir_.nodes[reader].origin.from_optimizer;
    });
  }

  // The axes that shard the first work on a weight, but not the weight. Its gradient is summed over
  // these.
  AxisList replica_axes(int value, const AxisList& own) const {
    constexpr int kFurthest = 8;  // Nodes to look through, such as casts and views.
    AxisList axes;
    for (int step = 0; step < kFurthest && axes.empty(); ++step) {
      if (readers_[value].empty() || ir_.nodes[readers_[value][0]].origin.role != Role::kForward)
        break;
      const int reader = readers_[value][0];
      const AxisList used = as_set(device_axes(axes_of(assignment_[reader].sharding)));
      axes = subtract(used, as_set(own)).value_or(AxisList());
      value = ir_.nodes[reader].outputs[0];
    }
    return axes;
  }

  // Makes `layout` that of the node's output.
  void constrain(int n, const TensorLayout& layout) {
    const Rule::Dims& dims = assignment_[n].rule->outputs[0];
    for (size_t d = 0; d < dims.size(); ++d) assignment_[n].sharding[dims[d][0]] = layout.dims[d];
    resharded_[ir_.nodes[n].outputs[0]] = true;
  }

  // A cast to 16 bits is sharded too, so that it is the narrow copy that is gathered.
  void shard_weight(int n, const TensorLayout& layout) {
    constrain(n, layout);
    assignment_[n].shard.of = ZeroShard::Of::kWeight;
    for (const int reader : readers_[ir_.nodes[n].outputs[0]]) {
      Node& node = ir_.nodes[reader];
      if (node.origin.role != Role::kForward || node.constraint >= 0) continue;
      if (node.op->is(kCasts) && !is_free(ir_, node) &&
          node.origin.stage == ir_.nodes[n].origin.stage) {
        node.origin.recompute = false;
        shard_weight(reader, layout);
      } else if (zero_.gathers_in_each_pass()) {
        recompute_views(reader);
      }
    }
  }

  // If the backward pass read the forward pass's view, the gathered weight would stay in memory.
  void recompute_views(int n) {
    Node& node = ir_.nodes[n];
    if (node.origin.role != Role::kForward || !is_free(ir_, node)) return;
    node.origin.recompute = true;
    node.origin.segment = -1;
    for (const int reader : readers_[node.outputs[0]]) recompute_views(reader);
  }

  Ir& ir_;
  Assignment& assignment_;
  Zero zero_;
  std::vector<std::vector<int>> readers_;
  std::map<std::string_view, int> gradients_;
  std::vector<bool> resharded_;  // For each value.
};

}  // namespace

AxisList Zero::sharding_axes(AxisList replicas, bool trained) const {
  if (level == 0 || (level < 3 && !trained)) return {};
  if (group == 0 || replicas.empty()) return replicas;
  std::ranges::sort(replicas, std::greater(), &Axis::stride);
  const int64_t count = block_count(replicas);
  const auto parts = take_prefix(replicas, count / std::gcd<int64_t>(count, group));
  return parts ? parts->second : AxisList();
}

ShardedIr shard_storage(ShardedIr graph, Zero zero) {
  if (zero.level == 0) return graph;
  StorageSharder sharder(graph, zero);
  for (int n = 0; n < std::ssize(graph.ir.nodes); ++n) {
    if (is_parameter(graph.ir.nodes[n])) sharder.shard_parameter(n);
  }
  const std::vector<int> dependent = sharder.dependent_nodes();
  graph.assignment = propagate_again(graph.ir, std::move(graph.assignment), dependent);
  return graph;
}

}  // namespace shardwright::internal
