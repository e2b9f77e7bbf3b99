#include "parallel/sharding/propagate.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "core/op/op.h"
#include "core/passes/batch/sample_wise.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

enum class Across : uint8_t { kMicroBatches, kRanks };

bool is_forward(const Node& node) { return node.origin.role == Role::kForward; }

// Whether the node is a table look-up that compares ids with this index.
bool is_table_row(const Node& node, int index) {
  return node.op->is(kLookup) &&
         std::any_of(node.body->terms.begin(), node.body->terms.end(), [index](const Term& term) {
           return term.code == Code::kPosition && term.integer == index;
         });
}

// An index is sharded at most once into micro-batches and once across ranks, and a sharding is
// never taken back, so the sweeps end.
class Propagation {
 public:
  explicit Propagation(const Ir& ir)
      : ir_(ir), readers_(readers(ir)), made_(ir.values.size()), fixed_(ir.nodes.size()) {
    nodes_.reserve(ir.nodes.size());
    std::unordered_map<const Compute*, std::shared_ptr<const Rule>> rules;
    for (int n = 0; n < std::ssize(ir.nodes); ++n) {
      const Node& node = ir.nodes[n];
      std::shared_ptr<const Rule>& rule = rules[node.body.get()];
      if (!rule || !node.body) rule = std::make_shared<const Rule>(rule_of(ir, node));
      NodeSharding sharding = unsharded(*rule);
      const bool read_once = std::all_of(node.outputs.begin(), node.outputs.end(),
                                         [&](int value) { return readers_[value].size() <= 1; });
      nodes_.push_back({rule, std::move(sharding), Reason::kReplicated, read_once});
      publish(n);
      (is_forward(node) ? forward_ : others_).push_back(n);
      if (!is_forward(node)) continue;
      for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
        family_reads_.try_emplace({node.origin.family, node.inputs[slot]}, n, slot);
      }
    }
  }

  Propagation(const Ir& ir, Assignment settled)
      : ir_(ir),
        readers_(readers(ir)),
        nodes_(std::move(settled)),
        made_(ir.values.size()),
        fixed_(ir.nodes.size()),
        across_(Across::kRanks) {}

  void shard_again(const std::vector<int>& nodes) {
    for (int n : nodes) {
      const Node& node = ir_.nodes[n];
      nodes_[n].sharding = unsharded(*nodes_[n].rule);
      publish(n);
      for (int input : node.inputs) publish(ir_.values[input].node);
      if (node.like >= 0) publish(ir_.values[node.like].node);
    }
    others_ = nodes;
    propagate_to_others();
  }

  void shard_micro_batches(int micro_batches) {
    across_ = Across::kMicroBatches;
    shard_batches({micro_batches, 0}, std::vector<bool>(ir_.nodes.size()));
    hoist();
    propagate_to_others();
  }

  void take_micro_batches(const Assignment& by_micro_batch) {
    for (int n = 0; n < std::ssize(nodes_); ++n) {
      nodes_[n].sharding = by_micro_batch[n].sharding;
      nodes_[n].in_loop = by_micro_batch[n].in_loop;
      publish(n);
    }
  }

  void shard_ranks(const std::vector<NodeSharding>& constraints, int ranks) {
    across_ = Across::kRanks;
    for (int n : forward_) {
      if (ir_.nodes[n].constraint < 0) continue;
      NodeSharding& sharding = nodes_[n].sharding;
      for (size_t i = 0; i < sharding.size(); ++i)
        sharding[i] = overlay(sharding[i], constraints[ir_.nodes[n].constraint][i]);
      nodes_[n].reason = Reason::kMarked;
      fixed_[n] = true;
      publish(n);
    }
    if (ranks == 1) return;
    shard_batches({ranks, 1}, reached_by_marks());
    propagate_to_others();
  }

  Assignment finish() { return std::move(nodes_); }

 private:
  void publish(int n) {
    const std::vector<int>& outputs = ir_.nodes[n].outputs;
    for (size_t k = 0; k < outputs.size(); ++k)
      made_[outputs[k]] = output_layout(*nodes_[n].rule, nodes_[n].sharding, k);
  }

  TensorLayout read_layout(int n, size_t slot) const {
    return input_layout(*nodes_[n].rule, nodes_[n].sharding, slot);
  }

  // A node of the backward pass sees a forward value as its own forward node did.
  TensorLayout seen_layout(const Node& node, int value) const {
    const auto read =
        is_forward(node) ? family_reads_.end() : family_reads_.find({node.origin.family, value});
    return read == family_reads_.end() ? made_[value]
                                       : read_layout(read->second.first, read->second.second);
  }

  // Rows that the graph pairs up stay together. Only ranks, which can exchange rows, share a group
  // where there are too few to go round.
  DimLayout batch_layout(int n, int64_t dim, Axis axis) const {
    const BatchAxis groups = samples_of_input(ir_, ir_.nodes[n]);
    const bool too_few =
        groups.size < axis.size * block_count(sharded_axes(nodes_[n].sharding[dim]));
    if (groups.size == groups.extent()) return {{groups.size, {axis}}};
    if (!too_few || across_ == Across::kMicroBatches)
      return canonical({{groups.outer, {}}, {groups.size, {axis}}, {groups.inner, {}}});
    const int64_t outer = std::gcd(groups.outer, axis.size);
    if (outer == 1) return {{groups.extent(), {axis}}};
    const int64_t rest = axis.size / outer;
    return canonical({{groups.outer, {{outer, rest}}},
                      {groups.size, rest > 1 ? AxisList{{rest, 1}} : AxisList()},
                      {groups.inner, {}}});
  }

  bool shard_batch(int n, Axis axis) {
    const auto dim = attr<int64_t>(ir_.nodes[n].attrs, "batch_dim");
    if (dim < 0 || !refine(n, static_cast<int>(dim), batch_layout(n, dim, axis))) return false;
    if (across_ == Across::kRanks) nodes_[n].reason = Reason::kBatchParallel;
    publish(n);
    return true;
  }

  // The inputs go first, since rows that were taken from them may have to lie as they do.
  void shard_batches(Axis axis, const std::vector<bool>& left_alone) {
    for (const bool is_input : {true, false}) {
      bool changed = is_input;
      for (int n : forward_) {
        const Node& node = ir_.nodes[n];
        if (!left_alone[n] && node.inputs.empty() == is_input && starts_batch(node))
          changed |= shard_batch(n, axis);
      }
      if (changed) propagate(forward_);
    }
  }

  bool refine(int n, int index, const DimLayout& offered) {
    NodeSharding& sharding = nodes_[n].sharding;
    const AxisList axes = sharded_axes(offered);
    if (axes.empty() || !nodes_[n].rule->indices[index].shardable) return false;
    DimLayout result;
    if (across_ == Across::kMicroBatches) {
      if (has_micro_batch_axis(axes_of(sharding))) return false;
      result = offered;
    } else {
      const AxisList devices = device_axes(axes);
      if (devices.empty() || !device_axes(sharded_axes(sharding[index])).empty() ||
          !independent(axes_of(sharding), devices)) {
        return false;
      }
      result = overlay(sharding[index], offered);
    }
    if (!is_one_range(result) && is_table_row(ir_.nodes[n], index)) return false;
    sharding[index] = std::move(result);
    return true;
  }

  // Takes what it can of `layout` for the operand whose dimensions are `dims`.
  bool offer(int n, const Rule::Dims& dims, const TensorLayout& layout, Reason reason) {
    bool changed = false;
    for (size_t d = 0; d < dims.size(); ++d) {
      if (layout.dims[d].size() == 1 && layout.dims[d][0].axes.empty()) continue;
      Shape extents;
      for (int index : dims[d]) extents.push_back(nodes_[n].rule->indices[index].extent);
      const std::vector<DimLayout> pieces = split_dim(layout.dims[d], extents);
      for (size_t i = 0; i < pieces.size(); ++i) changed |= refine(n, dims[d][i], pieces[i]);
    }
    if (!changed) return false;
    if (across_ == Across::kRanks) nodes_[n].reason = reason;
    publish(n);
    return true;
  }

  // Larger inputs choose first, as they cost most to move.
  bool follow_inputs(int n) {
    const Node& node = ir_.nodes[n];
    std::vector<size_t> slots(node.inputs.size());
    std::iota(slots.begin(), slots.end(), 0);
    std::stable_sort(slots.begin(), slots.end(), [&](size_t a, size_t b) {
      return ir_.type(node.inputs[a]).bytes() > ir_.type(node.inputs[b]).bytes();
    });
    bool changed = false;
    for (size_t slot : slots) {
      changed |= offer(n, nodes_[n].rule->inputs[slot], seen_layout(node, node.inputs[slot]),
                       Reason::kFollowsInputs);
    }
    return changed;
  }

  // The shardings that every reader wants, since any other would need a gather. An input or a
  // parameter instead lies as its first marked reader wants it, or else as its first reader does.
  std::optional<TensorLayout> wanted_by_users(const Node& node, int value) const {
    std::vector<int> users = readers_[value];
    std::erase_if(users, [&](int user) { return ir_.nodes[user].origin.role != node.origin.role; });
    if (node.op->is(kSource) && !users.empty()) {
      const auto marked = std::find_if(users.begin(), users.end(),
                                       [&](int user) { return ir_.nodes[user].constraint >= 0; });
      users = {marked == users.end() ? users[0] : *marked};
    }
    std::optional<TensorLayout> common;
    for (int user : users) {
      const std::vector<int>& inputs = ir_.nodes[user].inputs;
      const TensorLayout wanted =
          read_layout(user, std::find(inputs.begin(), inputs.end(), value) - inputs.begin());
      if (!common) common = wanted;
      for (size_t d = 0; d < wanted.dims.size(); ++d) {
        if (common->dims[d] != wanted.dims[d]) common->dims[d] = {{ir_.type(value).shape[d], {}}};
      }
    }
    return common;
  }

  bool follow_users(int n) {
    const Node& node = ir_.nodes[n];
    if (across_ == Across::kMicroBatches && node.op->is(kSource)) return false;
    bool changed = false;
    for (size_t k = 0; k < node.outputs.size(); ++k) {
      const auto wanted = wanted_by_users(node, node.outputs[k]);
      // A constant has no micro-batches, so its shards would not be the rows that a rank reads.
      if (!wanted ||
          (node.op->is(SourceKind::kConstant) && has_micro_batch_axis(sharded_axes(*wanted))))
        continue;
      changed |= offer(n, nodes_[n].rule->outputs[k], *wanted, Reason::kFollowsUsers);
    }
    return changed;
  }

  // A node looks again only at a side where something has changed.
  void propagate(const std::vector<int>& nodes) {
    std::vector<bool> inputs_seen(ir_.nodes.size());
    std::vector<bool> users_seen(ir_.nodes.size());
    bool changed = true;
    const auto note_change = [&](int n) {
      changed = true;
      inputs_seen[n] = users_seen[n] = false;
      for (int input : ir_.nodes[n].inputs) users_seen[ir_.values[input].node] = false;
      for (int output : ir_.nodes[n].outputs) {
        for (int reader : readers_[output]) inputs_seen[reader] = false;
      }
    };
    while (std::exchange(changed, false)) {
      for (int n : nodes) {
        if (fixed_[n] || inputs_seen[n]) continue;
        inputs_seen[n] = true;
        if (follow_inputs(n)) note_change(n);
      }
      for (auto n = nodes.rbegin(); n != nodes.rend(); ++n) {
        if (fixed_[*n] || users_seen[*n]) continue;
        users_seen[*n] = true;
        if (follow_users(*n)) note_change(*n);
      }
    }
  }

  // Where all readers gather a value alike, their gradients are added before one reduce-scatter.
  TensorLayout summed_layout(int value) const {
    std::optional<TensorLayout> common;
    for (int reader : readers_[value]) {
      const Node& node = ir_.nodes[reader];
      if (!is_forward(node)) continue;
      TensorLayout read =
          read_layout(reader, std::ranges::find(node.inputs, value) - node.inputs.begin());
      if (common && *common != read) return made_[value];
      common = std::move(read);
    }
    return common && same_micro_batches(*common, made_[value]) ? *common : made_[value];
  }

  // Shards the backward pass and the optimizer, once the forward pass is settled.
  void propagate_to_others() {
    for (int n : others_) {
      const Node& node = ir_.nodes[n];
      if (node.like < 0) continue;
      const bool is_sum = node.origin.role == Role::kBackward && node.origin.family < 0;
      const TensorLayout layout = is_sum ? summed_layout(node.like) : seen_layout(node, node.like);
      // Predication may have given the node other micro-batches than its forward value has.
      if (across_ == Across::kRanks && !fixed_[n] &&
          !same_micro_batches(layout, made_[node.outputs[0]]))
        continue;
      for (size_t d = 0; d < layout.dims.size(); ++d)
        nodes_[n].sharding[nodes_[n].rule->outputs[0][d][0]] = layout.dims[d];
      fixed_[n] = true;
      publish(n);
    }
    propagate(others_);
  }

  bool needs_whole_batch(int n) const {
    const Node& node = ir_.nodes[n];
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const TensorLayout& given = made_[node.inputs[slot]];
      if (has_micro_batch_axis(sharded_axes(given)) &&
          !same_micro_batches(given, read_layout(n, slot)))
        return true;
    }
    return has_micro_batch_axis(made_[node.outputs[0]].partial);
  }

  // What needs the whole batch but no parameter, such as a count of targets, is taken out of the
  // loop with everything before it, so that the loop can use it.
  void hoist() {
    std::vector<bool> from_parameter(ir_.nodes.size());
    std::vector<bool> hoisted(ir_.nodes.size());
    for (int n : forward_) {
      from_parameter[n] = is_parameter(ir_.nodes[n]);
      for (int input : ir_.nodes[n].inputs) {
        if (from_parameter[ir_.values[input].node]) from_parameter[n] = true;
      }
      hoisted[n] = !from_parameter[n] && needs_whole_batch(n);
    }
    for (auto n = forward_.rbegin(); n != forward_.rend(); ++n) {
      if (!hoisted[*n] || ir_.nodes[*n].op->is(kSource)) continue;
      for (int input : ir_.nodes[*n].inputs) hoisted[ir_.values[input].node] = true;
      nodes_[*n].sharding = unsharded(*nodes_[*n].rule);
      publish(*n);
    }
  }

  // Whether a path of tensors, scalars aside, joins each node to a marked one.
  std::vector<bool> reached_by_marks() const {
    std::vector<bool> reached(ir_.nodes.size());
    std::vector<int> pending;
    const auto reach = [&](int n) {
      if (!reached[n] && is_forward(ir_.nodes[n])) pending.push_back(n);
      reached[n] = true;
    };
    for (int n : forward_) {
      if (ir_.nodes[n].constraint >= 0) reach(n);
    }
    while (!pending.empty()) {
      const Node& node = ir_.nodes[pending.back()];
      pending.pop_back();
      for (int input : node.inputs) {
        if (!ir_.type(input).shape.empty()) reach(ir_.values[input].node);
      }
      for (int output : node.outputs) {
        if (!ir_.type(output).shape.empty())
          std::for_each(readers_[output].begin(), readers_[output].end(), reach);
      }
    }
    return reached;
  }

  const Ir& ir_;
  std::vector<std::vector<int>> readers_;
  Assignment nodes_;
  std::vector<TensorLayout> made_;  // For each value, the layout that its node gives it.
  std::vector<bool> fixed_;
  std::vector<int> forward_;
  std::vector<int> others_;
  // By family and value, the first forward node that reads it, and in which slot.
  std::map<std::pair<int, int>, std::pair<int, size_t>> family_reads_;
  Across across_ = Across::kMicroBatches;
};

}  // namespace

Assignment propagate_shardings(const Ir& ir, const std::vector<NodeSharding>& constraints,
                               int stage_ranks, int micro_batches) {
  Propagation propagation(ir);
  if (micro_batches > 1) propagation.shard_micro_batches(micro_batches);
  propagation.shard_ranks(constraints, stage_ranks);
  return propagation.finish();
}

Assignment propagate_micro_batches(const Ir& ir, int micro_batches) {
  Propagation propagation(ir);
  propagation.shard_micro_batches(micro_batches);
  return propagation.finish();
}

Assignment propagate_ranks(const Ir& ir, const Assignment& by_micro_batch,
                           const std::vector<NodeSharding>& constraints, int stage_ranks) {
  Propagation propagation(ir);
  propagation.take_micro_batches(by_micro_batch);
  propagation.shard_ranks(constraints, stage_ranks);
  return propagation.finish();
}

Assignment propagate_again(const Ir& ir, Assignment assignment, const std::vector<int>& nodes) {
  Propagation propagation(ir, std::move(assignment));
  propagation.shard_again(nodes);
  return propagation.finish();
}

}  // namespace shardwright::internal
