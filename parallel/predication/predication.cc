#include "parallel/predication/predication.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/op/attributes.h"
#include "core/op/builders.h"
#include "core/ops/structure.h"
#include "core/passes/simplify.h"
#include "parallel/layout/factors.h"
#include "parallel/predication/owner_rules.h"
#include "parallel/predication/predicate_ops.h"

namespace shardwright::internal {
namespace {

class Predicator {
 public:
  Predicator(const Ir& ir, const Assignment& by_micro_batch, int micro_batches)
      : ir_(ir),
        by_micro_batch_(by_micro_batch),
        micro_batches_(micro_batches),
        rules_(ir),
        rewriter_(ir),
        values_(ir.values.size()) {}

  std::optional<Predicated> run(const std::vector<int>& roots, bool training) {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) add_node(n);
    if (first_ == nullptr) return std::nullopt;
    std::vector<int> new_roots;
    for (const int root : roots) new_roots.push_back(TensorAccess::value(as_sum(root)));
    fill_assignment();

    Rewritten all = rewriter_.finish();
    for (size_t i = 0; i < roots.size(); ++i) all.map[roots[i]] = new_roots[i];
    Predicated result{drop_unused(*all.ir, new_roots, training), {}, {}};
    for (size_t n = 0; n < all.ir->nodes.size(); ++n) {
      if (result.graph.map[all.ir->nodes[n].outputs[0]] >= 0)
        result.by_micro_batch.push_back(std::move(assignment_[n]));
    }
    for (int& value : all.map) value = result.graph.map[value];
    result.graph.map = std::move(all.map);
    result.note = fmt::format(
        "{}: it takes rows across micro-batches, so each micro-batch runs it, and the work on "
        "those rows, at full size, and keeps its own rows",
        describe(first_->origin));
    return result;
  }

 private:
  enum class Kind : uint8_t {
    kInvariant,  // It is ready before the first micro-batch.
    kSharded,    // Each micro-batch has its shard.
    kOwned,      // Each micro-batch has all of it, but only its own rows are true.
    kLate,       // It is whole only after the last micro-batch.
  };

  // What is known of an old value.
  struct State {
    Kind kind = Kind::kInvariant;
    Owners owners;  // If it is sharded or owned.
    bool from_input = false;
    bool from_parameter = false;
    Tensor made;
    Tensor other_form;  // What `invariant` or `as_sum` has made of it.

    // Such a value is cheap to compute once more, for the whole batch and before the loop.
    bool can_be_invariant() const { return !from_input || !from_parameter; }
  };

  void add_node(int n) {
    const Node& node = ir_.nodes[n];
    State common{.from_input = is_input(node) && !ir_.type(node.outputs[0]).shape.empty(),
                 .from_parameter = is_parameter(node)};
    for (const int input : node.inputs) {
      common.from_input |= values_[input].from_input;
      common.from_parameter |= values_[input].from_parameter;
    }
    const bool in_loop = node.origin.role == Role::kForward || node.origin.role == Role::kBackward;
    if (!in_loop) common.from_input = common.from_parameter = true;
    for (const int output : node.outputs) values_[output] = common;

    if (in_loop && follows_its_sharding(n)) {
      keep(n, /*masks=*/false);
    } else if (!in_loop || !add_at_full_size(n)) {
      keep(n, /*masks=*/true);
    }
    Tensors made;
    for (const int output : node.outputs) made.push_back(values_[output].made);
    rewriter_.replace(node, made);
  }

  TensorLayout read_layout(int n, size_t slot) const {
    return input_layout(*by_micro_batch_[n].rule, by_micro_batch_[n].sharding, slot);
  }

  // Whether each micro-batch has the true values of all that its shard of the node reads.
  bool follows_its_sharding(int n) const {
    const Node& node = ir_.nodes[n];
    const TensorLayout result =
        output_layout(*by_micro_batch_[n].rule, by_micro_batch_[n].sharding, 0);
    // As a partial sum, the result of a look-up along the batch would have no owners.
    if (node.op->is(IndexedAccess::kGatherSlices) && has_micro_batch_axis(result.partial))
      return false;
    if (!has_micro_batch_axis(axes_of(by_micro_batch_[n].sharding))) return node.inputs.empty();
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const State& input = values_[node.inputs[slot]];
      if (input.can_be_invariant() || input.kind == Kind::kInvariant) continue;
      if (input.kind == Kind::kLate) return false;
      const Owners wanted = owners_of_shards(read_layout(n, slot));
      if (merged(input.owners, wanted) != wanted) return false;
      if (input.kind == Kind::kSharded && !arrives_as_read(n, slot)) return false;
    }
    return true;
  }

  TensorLayout made_layout(int value) const {
    const int n = ir_.values[value].node;
    return output_layout(*by_micro_batch_[n].rule, by_micro_batch_[n].sharding,
                         value - ir_.nodes[n].outputs[0]);
  }

  bool arrives_as_read(int n, size_t slot) const {
    const int input = ir_.nodes[n].inputs[slot];
    return values_[input].kind == Kind::kSharded &&
           same_micro_batches(made_layout(input), read_layout(n, slot));
  }

  // Adds the node with the sharding that it has. With `masks`, it reads owned values as partial
  // sums.
  void keep(int n, bool masks) {
    const Node& node = ir_.nodes[n];
    Tensors inputs;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const int input = node.inputs[slot];
      const bool is_redone = values_[input].can_be_invariant() && !arrives_as_read(n, slot) &&
                             node.origin.role <= Role::kBackward;
      inputs.push_back(is_redone ? invariant(input) : masks ? as_sum(input) : values_[input].made);
    }
    const Tensors outputs = copy(node, inputs);
    assign(by_micro_batch_[n].sharding, InLoop::kByLayout);
    for (size_t k = 0; k < outputs.size(); ++k) {
      State& state = values_[node.outputs[k]];
      const TensorLayout layout = made_layout(node.outputs[k]);
      state.made = outputs[k];
      state.owners = owners_of_shards(layout);
      state.kind = masks || has_micro_batch_axis(layout.partial) ? Kind::kLate
                   : has_micro_batch_axis(sharded_axes(layout))  ? Kind::kSharded
                                                                 : Kind::kInvariant;
    }
  }

  // Adds the node at full size, if its results then have owners or are sums over micro-batches.
  bool add_at_full_size(int n) {
    const Node& node = ir_.nodes[n];
    std::vector<Owners> owners;
    bool varies = false;
    for (const int input : node.inputs) {
      const State& state = values_[input];
      const bool is_invariant = state.can_be_invariant() || state.kind == Kind::kInvariant;
      if (!is_invariant && state.kind == Kind::kLate) return false;
      owners.push_back(is_invariant ? Owners() : state.owners);
      varies |= !is_invariant;
    }
    const Rule& rule = *by_micro_batch_[n].rule;
    const std::optional<OwnedResults> results =
        varies ? rules_.follow(node, rule, owners) : OwnedResults{};
    if (!results) return false;
    const bool reduces = varies && results->outputs.empty();
    if (reduces && !can_mask_reduction(node, rule, results->reduced)) return false;
    // LAPACK would call another micro-batch's matrix singular, so it gets the identity there.
    const bool guards = varies && needs_invertible(node);
    if (guards && std::ranges::count(results->outputs[0].rows, Owners::kEvery) > 0) return false;

    Tensors inputs;
    for (const int input : node.inputs) inputs.push_back(at_full_size(input, node));
    if (guards) {
      const Tensor mask = own_rows(results->outputs[0], inputs[0].shape(), inputs[0], node);
      inputs[0] = masked(inputs[0], mask, /*identity=*/true);
      assign({}, InLoop::kOwnRows);
    }
    const Tensors outputs =
        reduces ? add_masked_reduction(node, rule, inputs, results->reduced) : copy(node, inputs);
    assign({}, reduces ? InLoop::kPartialSum : varies ? InLoop::kOwnRows : InLoop::kByLayout);
    for (size_t k = 0; k < outputs.size(); ++k) {
      State& state = values_[node.outputs[k]];
      state.made = outputs[k];
      state.kind = reduces ? Kind::kLate : varies ? Kind::kOwned : Kind::kInvariant;
      if (state.kind == Kind::kOwned) state.owners = results->outputs[k];
    }
    if (varies && first_ == nullptr) first_ = &node;
    return true;
  }

  // A library's sum of products is masked by zeros in its factors, so that it stays that library's.
  bool masks_factors(const Node& node, const Rule& rule, const IndexOwners& reduced) const {
    if (rule.combiner != Combiner::kSum ||
        !(node.body ? !is_generated(node) : node.op->is(kConvolves)))
      return false;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const bool is_ids = node.op->is(kLookup) && slot == 1;
      if (!is_ids && !in_operand(rule, rule.inputs[slot], reduced)) return false;
    }
    return true;
  }

  bool can_mask_reduction(const Node& node, const Rule& rule, const IndexOwners& reduced) const {
    return masks_factors(node, rule, reduced) ||
           (node.body && !node.op->rule_fn && rule.combiner != Combiner::kCustom);
  }

  Tensors add_masked_reduction(const Node& node, const Rule& rule, Tensors inputs,
                               const IndexOwners& reduced) {
    if (masks_factors(node, rule, reduced)) {
      for (size_t slot = 0; slot < (node.op->is(kLookup) ? 1 : inputs.size()); ++slot) {
        const Owners owners = in_operand(rule, rule.inputs[slot], reduced).value_or(Owners());
        inputs[slot] =
            masked(inputs[slot], own_rows(owners, inputs[slot].shape(), inputs[slot], node));
        assign({}, InLoop::kOwnRows);
      }
      return copy(node, inputs);
    }
    Shape extents;
    for (const int index : reduced.indices) extents.push_back(rule.indices[index].extent);
    const Tensor mask = own_rows(reduced.owners, extents, inputs[0], node);
    inputs.push_back(mask.shape() == extents ? mask : ops::broadcast_to(mask, extents));
    return copy(with_masked_reductions(node, reduced.indices), inputs);
  }

  // A mask, which broadcasts to `shape`, of the rows that the running micro-batch owns.
  Tensor own_rows(const Owners& owners, Shape shape, const Tensor& beside, const Node& reader) {
    const OwnerSpan span = span_of(owners, shape);
    for (size_t d = 0; d < shape.size(); ++d) {
      if (d < span.first || d >= span.last) shape[d] = 1;
    }
    rewriter_.begin(reader);
    Tensor numbers = constant_vector(beside, span.rows);
    for (int number = owners.lookup; number >= 0; number = rules_.lookup(number).earlier) {
      const Tensor ids = invariant(rules_.lookup(number).ids);
      rewriter_.begin(reader);
      const Tensor table = constant_vector(beside, rules_.lookup(number).rows);
      numbers = ops::gather(ops::gather(table, ids, 0).reshape({-1}), numbers, 0);
    }
    const Tensor mask = is_running(numbers.reshape(shape), micro_batches_);
    shard_last_node(0, {{micro_batches_, {{micro_batches_, 0}}}});
    return mask;
  }

  // An owned value as a partial sum over micro-batches, and any other as it is.
  Tensor as_sum(int value) {
    State& state = values_[value];
    if (state.kind != Kind::kOwned) return state.made;
    if (!state.other_form) {
      const Node& producer = ir_.producer(value);
      state.other_form =
          masked(state.made, own_rows(state.owners, state.made.shape(), state.made, producer));
      assign({}, InLoop::kPartialSum);
    }
    return state.other_form;
  }

  // The value with all its rows in each micro-batch. A shard gets zeros for the rows that it lacks.
  Tensor at_full_size(int value, const Node& reader) {
    const State& state = values_[value];
    if (state.can_be_invariant()) return invariant(value);
    if (state.kind != Kind::kSharded) return state.made;
    Tensor& widened = widened_[{value, reader.origin.stage}];
    if (widened) return widened;
    const TensorLayout layout = made_layout(value);
    TensorLayout factors;
    int64_t axis = 0;
    for (const DimLayout& dim : layout.dims) {
      for (const Factor& factor : dim) {
        if (has_micro_batch_axis(factor.axes)) axis = std::ssize(factors.dims);
        factors.dims.push_back({factor});
      }
    }
    rewriter_.begin(reader);
    Tensor table = state.made;
    if (factors.dims.size() > layout.dims.size()) {
      table = table.reshape(global_shape(factors));
      shard_like_input(layout);
    }
    const Tensor rows = ops::gather(table, iota(table, table.shape()[axis]), axis);
    shard_last_node(static_cast<int>(axis), factors.dims[axis]);
    return widened = rows.reshape(state.made.shape());
  }

  // Computes the value once more, with all that it needs, for the whole batch.
  Tensor invariant(int value) {
    const auto at_hand = [&](int each) {
      const State& state = values_[each];
      return state.kind == Kind::kInvariant || ir_.producer(each).inputs.empty() ? state.made
                                                                                 : state.other_form;
    };
    std::set<int> missing;  // Nodes.
    for (std::vector<int> waiting = {value}; !waiting.empty();) {
      const int next = waiting.back();
      waiting.pop_back();
      if (at_hand(next) || !missing.insert(ir_.values[next].node).second) continue;
      const std::vector<int>& inputs = ir_.producer(next).inputs;
      waiting.insert(waiting.end(), inputs.begin(), inputs.end());
    }
    for (const int n : missing) {
      const Node& node = ir_.nodes[n];
      Tensors inputs;
      for (const int input : node.inputs) inputs.push_back(at_hand(input));
      const Tensors outputs = copy(node, inputs);
      for (size_t k = 0; k < outputs.size(); ++k) values_[node.outputs[k]].other_form = outputs[k];
    }
    return at_hand(value);
  }

  Tensors copy(const Node& node, const Tensors& inputs) {
    rewriter_.ir()->origin = node.origin;
    return rewriter_.copy(node, inputs);
  }

  // A new node is not sharded into micro-batches unless it is given such a sharding.
  void fill_assignment() {
    const Ir& made = *rewriter_.ir();
    while (assignment_.size() < made.nodes.size()) {
      const auto rule = std::make_shared<const Rule>(rule_of(made, made.nodes[assignment_.size()]));
      assignment_.push_back({rule, unsharded(*rule)});
    }
  }

  // For the last new node. An empty `sharding` leaves it whole.
  void assign(const NodeSharding& sharding, InLoop in_loop) {
    fill_assignment();
    if (!sharding.empty()) assignment_.back().sharding = sharding;
    assignment_.back().in_loop = in_loop;
  }

  // The last node sums over `index`, and each micro-batch keeps its own term of that sum.
  void shard_last_node(int index, const DimLayout& sharding) {
    assign({}, InLoop::kOwnRows);
    assignment_.back().sharding[index] = sharding;
  }

  void shard_like_input(const TensorLayout& layout) {
    fill_assignment();
    Assigned& last = assignment_.back();
    for (size_t d = 0; d < layout.dims.size(); ++d) {
      const std::vector<int>& indices = last.rule->inputs[0][d];
      Shape extents;
      for (const int index : indices) extents.push_back(last.rule->indices[index].extent);
      const std::vector<DimLayout> pieces = split_dim(layout.dims[d], extents);
      for (size_t i = 0; i < indices.size(); ++i) last.sharding[indices[i]] = pieces[i];
    }
  }

  const Ir& ir_;
  const Assignment& by_micro_batch_;
  int micro_batches_;
  OwnerRules rules_;
  Rewriter rewriter_;
  std::vector<State> values_;
  std::map<std::pair<int, int>, Tensor> widened_;  // By the old value and its reader's stage.
  Assignment assignment_;                          // Of the new nodes so far.
  const Node* first_ = nullptr;                    // That runs at full size in the loop.
};

}  // namespace

std::optional<Predicated> predicate_micro_batches(const Ir& ir, const Assignment& by_micro_batch,
                                                  int micro_batches, const std::vector<int>& roots,
                                                  bool training) {
  return Predicator(ir, by_micro_batch, micro_batches).run(roots, training);
}

}  // namespace shardwright::internal
