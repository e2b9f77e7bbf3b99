#include "parallel/spmd/partition.h"

#include <algorithm>
#include <numeric>

#include "core/op/op.h"
#include "parallel/layout/factors.h"
#include "parallel/sharding/zero.h"
#include "parallel/spmd/linearity.h"
#include "parallel/spmd/spmd_builder.h"

namespace shardwright::internal {
namespace {

// The partial sums that pass through a node instead of being reduced before it.
struct Flow {
  std::vector<int> slots;  // The inputs in which the node is linear.
  AxisList devices;        // The axes over which its result will be partial.
  AxisList micro_batches;
};

class Partitioner {
 public:
  Partitioner(const Ir& ir, const Assignment& assignment, const Partitioning& how)
      : ir_(ir),
        assignment_(assignment),
        zero_{how.zero},
        micro_batch_axis_{how.micro_batches, 0},
        readers_(readers(ir)),
        builder_(how, ir.nodes.size()),
        made_(ir.values.size(), -1) {}

  SpmdGraph run(const std::vector<SpmdPort>& results) {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) {
      const Node& node = ir_.nodes[n];
      if (is_made_on_demand(node)) continue;
      if (node.op->is(kSource)) {
        add_persistent(n);
      } else if (node.op->is(Movement::kIdentity) && made_[node.inputs[0]] < 0) {
        const auto same = same_as_.find(node.inputs[0]);
        same_as_[node.outputs[0]] = same == same_as_.end() ? node.inputs[0] : same->second;
      } else {
        add_node(n);
      }
    }
    for (const SpmdPort& result : results) {
      TensorLayout layout = {.dims = layout_of(result.value).dims};
      for (DimLayout& dim : layout.dims) dim = device_part(dim);
      const Origin& origin = ir_.producer(result.value).origin;
      const int value = builder_.reconciled(fetch(result.value, layout, origin));
      builder_.add_port(result.kind, result.name, builder_.preserve(value, origin));
    }
    return builder_.finish();
  }

 private:
  // Inputs and constants cost nothing to have in any layout, on any stage.
  static bool is_made_on_demand(const Node& node) {
    return is_input(node) || (node.op->is(kFree) && node.inputs.empty());
  }

  TensorLayout layout_of(int value) const {
    const int n = ir_.values[value].node;
    return output_layout(*assignment_[n].rule, assignment_[n].sharding,
                         value - ir_.nodes[n].outputs[0]);
  }

  int fetch(int value, const TensorLayout& layout, const Origin& reader) {
    if (const auto same = same_as_.find(value); same != same_as_.end()) value = same->second;
    if (made_[value] >= 0) return builder_.convert(made_[value], layout, reader);
    std::vector<int>& copies = on_demand_[value];
    for (int copy : copies) {
      if (builder_[copy].layout == layout && builder_[copy].stage == reader.stage) return copy;
    }
    Node producer = ir_.producer(value);
    producer.origin.stage = reader.stage;
    producer.origin.virtual_stage = 0;
    const DType dtype = ir_.type(value).dtype;
    copies.push_back(
        producer.op->is(kSource)
            ? builder_.feed(producer.origin.name, dtype, layout, reader.stage)
            : builder_.add(std::move(producer), layout.dims, {dtype}, {layout}, true)[0]);
    return copies.back();
  }

  static PortKind port_kind(const Node& node) {
    if (is_variable(node)) return PortKind::kParameter;
    return node.op->is(SourceKind::kConstant) ? PortKind::kConstant : PortKind::kState;
  }

  // A parameter, a buffer, a constant or the optimizer's state.
  void add_persistent(int n) {
    Node node = ir_.nodes[n];
    const int value = node.outputs[0];
    const PortKind kind = port_kind(node);
    const std::string name = attr<std::string>(node.attrs, "name");
    node.op = &builtin_op("FirstValue");
    node.origin.role = Role::kInit;
    made_[value] = builder_.add(std::move(node), assignment_[n].sharding, {ir_.type(value).dtype},
                                {layout_of(value)})[0];
    builder_.add_port(kind, name, made_[value]);
  }

  // The axes over which input `slot` is a partial sum that may pass into node `n`. It passes only
  // where that saves a reduction or makes it no larger.
  AxisList passing(int n, int slot) const {
    const Node& node = ir_.nodes[n];
    const int input = node.inputs[slot];
    if (made_[input] < 0 || !assignment_[ir_.values[input].node].read_once) return {};
    const TensorLayout& layout = builder_[made_[input]].layout;
    const bool passes =
        !layout.partial.empty() && layout.combiner == Combiner::kSum &&
        layout.dims == input_layout(*assignment_[n].rule, assignment_[n].sharding, slot).dims &&
        independent(device_axes(layout.partial), axes_of(assignment_[n].sharding)) &&
        ir_.type(node.outputs[0]).bytes() <= ir_.type(input).bytes();
    return passes ? layout.partial : AxisList();
  }

  // A sum over micro-batches passes if the node can then run in the loop with no reduction there.
  bool micro_batch_sum_passes(int n, const Flow& flow) const {
    const Node& node = ir_.nodes[n];
    if (has_micro_batch_axis(axes_of(assignment_[n].sharding))) return false;
    for (int slot = 0; slot < std::ssize(node.inputs); ++slot) {
      const int made = made_[node.inputs[slot]];
      if (std::find(flow.slots.begin(), flow.slots.end(), slot) == flow.slots.end()) {
        if (made >= 0 && builder_[made].ready.phase != Phase::kPrologue) return false;
        continue;
      }
      const AxisList axes = passing(n, slot);
      if (!has_micro_batch_axis(axes) || builder_[made].stage != node.origin.stage ||
          !subtract(flow.devices, device_axes(axes))) {
        return false;
      }
    }
    return true;
  }

  Flow choose_flow(int n) const {
    const Node& node = ir_.nodes[n];
    if (node.constraint >= 0 || node.attrs.contains("complete")) return {};
    for (std::vector<int> slots : node.op->linear_groups) {
      if (slots.empty()) {
        slots.resize(node.inputs.size());
        std::iota(slots.begin(), slots.end(), 0);
      }
      if (!distributes_over_sums(ir_, node, slots)) continue;
      Flow flow{slots, {}, {}};
      for (int slot : slots) {
        const AxisList axes = device_axes(passing(n, slot));
        if (block_count(axes) > block_count(flow.devices)) flow.devices = axes;
      }
      if (micro_batch_sum_passes(n, flow)) flow.micro_batches = {passing(n, slots[0]).back()};
      if (!flow.devices.empty() || !flow.micro_batches.empty()) return flow;
    }
    return {};
  }

  // Whether a library call of the backward pass reads an activation that was gathered for its
  // forward node. It gathers that again, so that only the shard is kept in between.
  bool gathers_again(const Node& node, int value, const TensorLayout& layout) const {
    constexpr int64_t kWorthACollective = 4096;
    if (node.origin.role != Role::kBackward || is_generated(node) || is_free(ir_, node) ||
        made_[value] < 0 || element_count(ir_.type(value).shape) < kWorthACollective) {
      return false;
    }
    const SpmdValue& made = builder_[made_[value]];
    if (made.ready.phase != Phase::kForward || made.layout == layout ||
        !made.layout.partial.empty() || !layout.partial.empty() ||
        !same_micro_batches(made.layout, layout)) {
      return false;
    }
    const std::vector<Move> moves = reshard(made.layout, layout);
    return moves.size() == 1 && moves[0].kind == TransferKind::kAllGather;
  }

  // Under ZeRO 3, work in the loop gathers a weight for itself, in each pass and micro-batch.
  int fetch_operand(int n, int slot, const TensorLayout& layout) {
    const Node& node = ir_.nodes[n];
    const int value = node.inputs[slot];
    const bool is_passing =
        zero_.gathers_in_each_pass() &&
        assignment_[ir_.values[value].node].shard.of == ZeroShard::Of::kWeight &&
        node.origin.role <= Role::kBackward && layout.partial.empty() &&
        (!builder_.looped() || is_free(ir_, node) ||
         has_micro_batch_axis(axes_of(assignment_[n].sharding)));
    if (is_passing || gathers_again(node, value, layout))
      return builder_.borrow(made_[value], layout, node.origin,
                             is_passing ? Pace::kGather : Pace::kRegather);
    const ZeroShard& shard = assignment_[n].shard;
    if (shard.of != ZeroShard::Of::kGradient) return fetch(value, layout, node.origin);
    const int scattered = builder_.scatter(made_[value], layout, shard.axes,
                                           zero_.scatters_each_micro_batch(), node.origin);
    return builder_.convert(scattered, layout, node.origin);
  }

  int fetch_input(int n, int slot, const Flow& flow) {
    const Node& node = ir_.nodes[n];
    TensorLayout layout = input_layout(*assignment_[n].rule, assignment_[n].sharding, slot);
    if (std::find(flow.slots.begin(), flow.slots.end(), slot) == flow.slots.end()) {
      return fetch_operand(n, slot, layout);
    }
    // An addend that is not partial over some of the axes is added on one rank along them.
    const AxisList own = device_axes(passing(n, slot));
    const std::optional<AxisList> missing = subtract(flow.devices, own);
    layout.partial = as_set(joined(missing ? own : AxisList(), flow.micro_batches));
    const int value = fetch_operand(n, slot, layout);
    const AxisList replicated = missing.value_or(flow.devices);
    return replicated.empty() ? value : builder_.add_once(value, replicated, node.origin);
  }

  // An update is made of operations that round alike everywhere. So the replicas of what it writes
  // stay identical, as long as those of what it reads are.
  int fetch_reconciled(int n, int slot, const Flow& flow) {
    const Node& node = ir_.nodes[n];
    const int value = fetch_input(n, slot, flow);
    const bool must_agree = !node.op->overwritten.empty() || node.attrs.contains("reconcile");
    return must_agree ? builder_.reconcile(value, node.origin) : value;
  }

  void add_node(int n) {
    const Flow flow = choose_flow(n);
    if (ir_.nodes[n].op->is(Movement::kIdentity)) {
      made_[ir_.nodes[n].outputs[0]] = fetch_reconciled(n, 0, flow);
      return;
    }
    Node node = ir_.nodes[n];
    for (int slot = 0; slot < std::ssize(node.inputs); ++slot)
      node.inputs[slot] = fetch_reconciled(n, slot, flow);
    const std::vector<int> outputs = node.outputs;

    const InLoop in_loop = assignment_[n].in_loop;
    std::vector<DType> dtypes;
    std::vector<TensorLayout> layouts;
    for (int output : outputs) {
      dtypes.push_back(ir_.type(output).dtype);
      TensorLayout& layout = layouts.emplace_back(layout_of(output));
      layout.partial = as_set(joined(joined(layout.partial, flow.devices), flow.micro_batches));
      if (in_loop == InLoop::kOwnRows) layout.partial = device_axes(layout.partial);
      if (in_loop == InLoop::kPartialSum) {
        layout.partial = as_set(joined(layout.partial, {micro_batch_axis_}));
        layout.combiner = assignment_[n].rule->combiner;
      }
    }
    const NodeSharding& sharding = assignment_[n].sharding;
    const std::vector<int> made =
        layouts[0].combiner == Combiner::kCustom
            ? builder_.add_custom(std::move(node), sharding, dtypes, layouts[0])
            : builder_.add(std::move(node), sharding, dtypes, layouts, is_free(ir_, ir_.nodes[n]),
                           in_loop == InLoop::kOwnRows);
    if (assignment_[n].shard.of == ZeroShard::Of::kWeight) builder_.move_to_prologue(made[0]);
    for (size_t k = 0; k < made.size(); ++k) made_[outputs[k]] = made[k];
    if (ir_.nodes[n].op->is(kContraction)) reduce_at_once(ir_.nodes[n], layouts[0]);
  }

  bool has_out_strategy(int value) const {
    return std::ranges::any_of(readers_[value], [&](int user) {
      const Node& node = ir_.nodes[user];
      return node.attrs.contains("out") ||
             (node.op->is(kCasts) && has_out_strategy(node.outputs[0]));
    });
  }

  // A sharded contraction ends in an all-reduce, unless an out_strategy says how it ends.
  void reduce_at_once(const Node& node, const TensorLayout& layout) {
    if (has_micro_batch_axis(layout.partial) || has_out_strategy(node.outputs[0])) return;
    made_[node.outputs[0]] = fetch(node.outputs[0], {.dims = layout.dims}, node.origin);
  }

  const Ir& ir_;
  const Assignment& assignment_;
  Zero zero_;
  Axis micro_batch_axis_;
  std::vector<std::vector<int>> readers_;
  SpmdBuilder builder_;
  std::vector<int> made_;  // For each value, the SPMD one; -1 if it is made on demand.
  std::map<int, std::vector<int>> on_demand_;  // The copies made of such a value so far.
  std::map<int, int> same_as_;                 // For an Identity of such a value, that value.
};

}  // namespace

SpmdGraph partition(const Ir& ir, const Assignment& assignment,
                    const std::vector<SpmdPort>& results, const Partitioning& how) {
  return Partitioner(ir, assignment, how).run(results);
}

}  // namespace shardwright::internal
