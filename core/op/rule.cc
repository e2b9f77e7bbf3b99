#include "core/op/rule.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// Blocks every index that is anything but a plain subscript, or that is reduced anywhere but last.
void block_indices(const Compute& body, Rule& rule) {
  std::vector<bool> is_result(body.terms.size());
  for (const Store& store : body.stores) {
    const Term& term = body.terms[store.value];
    is_result[term.code == Code::kCast ? term.args[0] : store.value] = true;
  }
  for (size_t t = 0; t < body.terms.size(); ++t) {
    const Term& term = body.terms[t];
    if (term.code == Code::kReduce) {
      rule.combiner = term.combiner;
      for (size_t i = 0; i < body.extents.size(); ++i) {
        if ((term.integer >> i & 1) != 0 && !is_result[t]) rule.indices[i].shardable = false;
      }
    }
    for (int arg : term.args) {
      if (body.terms[arg].code != Code::kIndex) continue;
      if (term.code != Code::kLoad || std::count(term.args.begin(), term.args.end(), arg) > 1) {
        rule.indices[body.terms[arg].integer].shardable = false;
      }
    }
  }
}

// A dimension is an index if every access has that index there and it spans the dimension.
Rule::Dims dims_of(const Compute& body, const Shape& shape,
                   const std::vector<const TermList*>& accesses, Rule& rule) {
  Rule::Dims dims;
  for (size_t d = 0; d < shape.size(); ++d) {
    std::vector<int> found;
    for (const TermList* at : accesses) {
      const Term& term = body.terms[(*at)[d]];
      if (term.code == Code::kIndex) found.push_back(static_cast<int>(term.integer));
    }
    if (!found.empty() && body.extents[found[0]] == shape[d] &&
        std::count(found.begin(), found.end(), found[0]) == std::ssize(accesses)) {
      dims.push_back({found[0]});
      continue;
    }
    for (int index : found) rule.indices[index].shardable = false;
    dims.push_back({rule.add(shape[d], false)});
  }
  return dims;
}

Rule rule_of_body(const Compute& body, const Types& inputs, const Types& outputs) {
  Rule rule;
  for (int64_t extent : body.extents) rule.add(extent);
  block_indices(body, rule);
  std::vector<std::vector<const TermList*>> loads(inputs.size());
  for (const Term& term : body.terms) {
    if (term.code == Code::kLoad) loads[term.integer].push_back(&term.args);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    rule.inputs.push_back(dims_of(body, inputs[i].shape, loads[i], rule));
  }
  for (size_t k = 0; k < outputs.size(); ++k) {
    rule.outputs.push_back(dims_of(body, outputs[k].shape, {&body.stores[k].at}, rule));
  }
  return rule;
}

// Classes of the dimensions of a graph's values.
class DimClasses {
 public:
  explicit DimClasses(const Ir& ir) {
    for (const Value& value : ir.values) {
      first_.push_back(static_cast<int>(parent_.size()));
      parent_.resize(parent_.size() + value.type.shape.size());
    }
    std::iota(parent_.begin(), parent_.end(), 0);
  }

  int find(int value, size_t dim) const {
    int id = first_[value] + static_cast<int>(dim);
    while (parent_[id] != id) id = parent_[id];
    return id;
  }

  // Joins the dimensions that are one shardable index of `node`.
  void join(const Node& node, const Rule& rule) {
    std::vector<int> seen(rule.indices.size(), -1);
    const auto visit = [&](const std::vector<int>& values, const std::vector<Rule::Dims>& dims) {
      for (size_t k = 0; k < values.size(); ++k) {
        for (size_t d = 0; d < dims[k].size(); ++d) {
          const int index = dims[k][d][0];
          if (dims[k][d].size() != 1 || !rule.indices[index].shardable) continue;
          if (seen[index] < 0) seen[index] = find(values[k], d);
          int root = seen[index];
          while (parent_[root] != root) root = parent_[root];
          parent_[find(values[k], d)] = root;
        }
      }
    };
    visit(node.inputs, rule.inputs);
    visit(node.outputs, rule.outputs);
  }

 private:
  std::vector<int> first_;
  std::vector<int> parent_;
};

// The classes that one kernel could not be given just a part of.
std::set<int> whole_classes(const Ir& ir, const DimClasses& classes) {
  std::set<int> whole;
  for (const Node& part : ir.nodes) {
    if (part.inputs.empty()) continue;
    Rule rule = rule_of(ir, part);
    std::vector<bool> used(part.body->terms.size());
    for (const Term& term : part.body->terms) {
      for (const int arg : term.args) used[arg] = true;
    }
    for (const Store& store : part.body->stores) used[store.value] = true;
    for (size_t t = 0; t < used.size(); ++t) {
      const Term& term = part.body->terms[t];
      if (used[t] && term.code == Code::kPosition) rule.indices[term.integer].shardable = false;
    }
    const auto visit = [&](int value, const Rule::Dims& dims) {
      for (size_t d = 0; d < dims.size(); ++d) {
        if (!rule.indices[dims[d][0]].shardable ||
            std::ranges::count(rule.outputs[0], dims[d]) == 0)
          whole.insert(classes.find(value, d));
      }
    };
    for (size_t k = 0; k < part.inputs.size(); ++k) visit(part.inputs[k], rule.inputs[k]);
    for (size_t k = 0; k < part.outputs.size(); ++k) visit(part.outputs[k], rule.outputs[k]);
  }
  return whole;
}

// A composite's rule says only which dimensions go together. Its parts decide how shards are run.
Rule rule_of_composite(const Decomposed& decomposed, size_t inputs, bool is_one_kernel) {
  DimClasses classes(*decomposed.ir);
  for (const Node& part : decomposed.ir->nodes) classes.join(part, rule_of(*decomposed.ir, part));
  const std::set<int> whole =
      is_one_kernel ? whole_classes(*decomposed.ir, classes) : std::set<int>();
  Rule rule;
  std::map<int, int> index_of_class;
  const auto dims = [&](int value) {
    Rule::Dims result;
    const Shape& shape = decomposed.ir->type(value).shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      const auto [entry, is_new] = index_of_class.try_emplace(classes.find(value, d));
      if (is_new) entry->second = rule.add(shape[d], !whole.contains(entry->first));
      result.push_back({entry->second});
    }
    return result;
  };
  for (int value = 0; value < inputs; ++value) rule.inputs.push_back(dims(value));
  for (int value : decomposed.outputs) rule.outputs.push_back(dims(value));
  return rule;
}

}  // namespace

Rule rule_of_whole(const Decomposed& decomposed, size_t inputs) {
  Rule rule = rule_of_composite(decomposed, inputs, true);
  for (int index = 0; index < std::ssize(rule.indices); ++index) {
    const auto count = [&](const Rule::Dims& dims) {
      return std::ranges::count(dims, std::vector{index});
    };
    rule.indices[index].shardable &=
        std::ranges::all_of(rule.outputs,
                            [&](const Rule::Dims& dims) { return count(dims) == 1; }) &&
        std::ranges::all_of(rule.inputs, [&](const Rule::Dims& dims) { return count(dims) <= 1; });
  }
  return rule;
}

Rule rule_of(const Ir& ir, const Node& node) {
  const Types inputs = ir.types(node.inputs);
  if (node.op->node_rule_fn) return node.op->node_rule_fn(inputs, node.attrs);
  if (node.op->decomposes() && !node.op->rule_fn)
    return rule_of_composite(decompose_alone(*node.op, inputs, node.attrs), inputs.size(), false);
  const Types outputs = ir.types(node.outputs);
  return node.op->rule_fn ? node.op->rule_fn(inputs, outputs)
                          : rule_of_body(*node.body, inputs, outputs);
}

}  // namespace shardwright::internal
