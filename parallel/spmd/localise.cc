#include "parallel/spmd/localise.h"

#include <unordered_map>

#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

class BodyLocaliser {
 public:
  BodyLocaliser(const NodeSharding& sharding, Holder holder, ArgumentTable& table)
      : sharding_(sharding), holder_(holder), table_(table) {}

  Compute run(const Compute& body) {
    for (size_t i = 0; i < body.extents.size(); ++i)
      result_.extents.push_back(local_extent(sharding_[i], holder_));
    std::vector<int> ids;
    std::map<int64_t, int> index_terms;
    for (Term term : body.terms) {
      if (narrows_an_empty_extreme(body, term))
        term = identity_of(body.terms[term.args[0]].combiner, term.type);
      for (int& arg : term.args) arg = ids[arg];
      if (term.code == Code::kPosition) {
        ids.push_back(position(index_terms.at(term.integer), sharding_[term.integer]));
      } else if (term.code == Code::kKey) {
        ids.push_back(argument({term.integer, {}}));
      } else {
        if (term.code == Code::kIndex)
          index_terms[term.integer] = static_cast<int>(result_.terms.size());
        ids.push_back(add(std::move(term)));
      }
    }
    for (Store store : body.stores) {
      for (int& subscript : store.at) subscript = ids[subscript];
      store.value = ids[store.value];
      result_.stores.push_back(std::move(store));
    }
    return std::move(result_);
  }

 private:
  // The maximum of an empty shard must lose to every other shard's. The least int32 does, but not
  // once it has wrapped to an int8's 0, so the identity has to be that of the narrow type.
  bool narrows_an_empty_extreme(const Compute& body, const Term& term) const {
    if (term.code != Code::kCast || is_float(term.type)) return false;
    const Term& reduction = body.terms[term.args[0]];
    if (reduction.code != Code::kReduce ||
        (reduction.combiner != Combiner::kMax && reduction.combiner != Combiner::kMin))
      return false;
    for (size_t i = 0; i < body.extents.size(); ++i) {
      if ((reduction.integer >> i & 1) != 0 && result_.extents[i] == 0 && body.extents[i] > 0)
        return true;
    }
    return false;
  }

  int add(Term term) {
    result_.terms.push_back(std::move(term));
    return static_cast<int>(result_.terms.size()) - 1;
  }

  int binary(Code code, int a, int b) { return add({.code = code, .args = {a, b}}); }
  int constant(int64_t value) { return add({.integer = value}); }
  int argument(const Argument& value) {
    return add({.code = Code::kArgument, .integer = table_.number_of(value)});
  }

  // Splits a shard's index into one digit for each factor, and moves each to its block.
  int position(int index, const DimLayout& dim) {
    if (dim.size() > 1 && !dim[0].axes.empty() && is_one_range(dim)) {
      const int64_t grain = local_extent({dim.begin() + 1, dim.end()}, holder_);
      return binary(Code::kAdd, index, argument({0, dim[0], grain}));
    }
    int total = -1;
    int64_t inner = std::max<int64_t>(local_extent(dim, holder_), 1);
    for (const Factor& factor : dim) {
      const int64_t extent = std::max<int64_t>(block_of(factor, holder_).size(), 1);
      inner = std::max<int64_t>(inner / extent, 1);
      int digit = inner == 1 ? index : binary(Code::kDiv, index, constant(inner));
      if (total >= 0) digit = binary(Code::kMod, digit, constant(extent));
      if (!factor.axes.empty()) digit = binary(Code::kAdd, digit, argument({0, factor}));
      total = total < 0
                  ? digit
                  : binary(Code::kAdd, binary(Code::kMul, total, constant(factor.size)), digit);
    }
    return total;
  }

  const NodeSharding& sharding_;
  Holder holder_;
  ArgumentTable& table_;
  Compute result_;
};

class TaskLocaliser {
 public:
  TaskLocaliser(const SpmdGraph& spmd, const TaskGraph& tasks, Holder holder, ArgumentTable& table)
      : spmd_(spmd), tasks_(tasks), holder_(holder), table_(table) {}

  LocalTask run(const std::vector<int>& nodes) {
    task_.graph.nodes.reserve(3 * nodes.size());
    task_.graph.values.reserve(3 * nodes.size());
    local_.reserve(3 * nodes.size());
    for (int n : nodes) {
      for (int input : spmd_.nodes[n].node.inputs) bring(input);
      add(spmd_.nodes[n]);
      for (int output : spmd_.nodes[n].node.outputs) {
        if (!tasks_.stored[output] || spmd_.values[output].storage >= 0) continue;
        task_.outputs.push_back(local_[output]);
        task_.shared[local_[output]] = output;
      }
    }
    return std::move(task_);
  }

 private:
  TensorType type_of(int value) const {
    return {spmd_.values[value].dtype, local_shape(spmd_.values[value].layout, holder_)};
  }

  // Makes `value` available: from memory, or by repeating the free nodes that lead to it.
  void bring(int value) {
    std::vector<const SpmdNode*> chain;
    while (!local_.contains(value)) {
      if (tasks_.stored[value]) {
        const int storage = spmd_.values[value].storage;
        local_[value] = task_.graph.append({.op = &builtin_op("Input")}, {type_of(value)})[0];
        task_.graph.values.back().order = spmd_.values[value].order;
        task_.shared[local_[value]] = storage >= 0 ? storage : value;
        break;
      }
      chain.push_back(&spmd_.nodes[spmd_.values[value].node]);
      if (chain.back()->node.inputs.empty()) break;
      value = chain.back()->node.inputs[0];
    }
    for (auto node = chain.rbegin(); node != chain.rend(); ++node) add(**node);
  }

  void add(const SpmdNode& spmd_node) {
    const Node& whole = spmd_node.node;
    // An expansion reads the attributes only of a node that has no body.
    Node node{.op = whole.op,
              .attrs = whole.body ? Attrs() : whole.attrs,
              .inputs = whole.inputs,
              .body = whole.body,
              .origin = {.name = whole.origin.name,
                         .op = whole.origin.op,
                         .role = whole.origin.role,
                         .recompute = whole.origin.recompute,
                         .pure = whole.origin.pure}};
    for (int& input : node.inputs) input = local_.at(input);
    Types types;
    for (int output : whole.outputs) types.push_back(type_of(output));
    if (node.body) {
      auto& [sharding, body] = last_localised_[node.body.get()];
      if (!body || *sharding != spmd_node.sharding) {
        sharding = &spmd_node.sharding;
        body = std::make_shared<const Compute>(
            BodyLocaliser(*sharding, holder_, table_).run(*node.body));
      }
      node.body = body;
    }
    if (node.attrs.contains("shape")) node.attrs["shape"] = types[0].shape;
    const std::vector<int> made = task_.graph.append(std::move(node), std::move(types));
    for (size_t k = 0; k < made.size(); ++k) {
      local_[whole.outputs[k]] = made[k];
      task_.graph.values[made[k]].order = spmd_.values[whole.outputs[k]].order;
    }
  }

  const SpmdGraph& spmd_;
  const TaskGraph& tasks_;
  Holder holder_;
  ArgumentTable& table_;
  LocalTask task_;
  std::unordered_map<int, int> local_;
  std::unordered_map<const Compute*, std::pair<const NodeSharding*, std::shared_ptr<const Compute>>>
      last_localised_;
};

}  // namespace

int ArgumentTable::number_of(const Argument& argument) {
  std::vector<int64_t> key = {argument.constant, argument.scale, argument.block.size};
  for (Axis axis : argument.block.axes) key.insert(key.end(), {axis.size, axis.stride});
  const auto [entry, is_new] = numbers_.try_emplace(std::move(key), arguments_.size());
  if (is_new) arguments_.push_back(argument);
  return entry->second;
}

LocalTask localise(const SpmdGraph& spmd, const TaskGraph& tasks, const std::vector<int>& nodes,
                   Holder holder, ArgumentTable& table) {
  return TaskLocaliser(spmd, tasks, holder, table).run(nodes);
}

}  // namespace shardwright::internal
