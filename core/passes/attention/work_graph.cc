#include "core/passes/attention/work_graph.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/base/promotion.h"
#include "core/graph/marks.h"
#include "core/ops/custom.h"

namespace shardwright::internal::masks {

// From these on, neighbouring floats are 64 or more apart.
double huge_for(DType dtype) { return dtype == DType::kFloat64 ? 0x1p58 : 0x1p29; }

bool is_pinned(const Node& node) {
  return node.attrs.contains(kExpansionAttr) ||
         (node.marks && !node.marks->in_strategy.empty() && !node.marks->searched);
}

WorkGraph::WorkGraph(std::shared_ptr<Ir> ir, const StoredArrays& arrays)
    : ir_(std::move(ir)),
      arrays_(arrays),
      old_nodes_(static_cast<int>(ir_->nodes.size())),
      old_values_(static_cast<int>(ir_->values.size())) {}

const Array* WorkGraph::array_of(const Node& source) const {
  if (!source.op->is(kSource)) return nullptr;
  const auto found = arrays_.find(attr<std::string>(source.attrs, "name"));
  return found == arrays_.end() ? nullptr : found->second.get();
}

const WorkGraph::Parts& WorkGraph::parts_of(int node) {
  if (const auto known = parts_.find(node); known != parts_.end()) return known->second;
  const Node whole = ir_->nodes[node];
  const std::optional<Origin> outer = std::exchange(ir_->origin, whole.origin);
  Parts parts{.first = static_cast<int>(ir_->values.size())};
  parts.outputs = values_of(whole.op->composite_fn(tensors_of(ir_, whole.inputs), whole.attrs));
  ir_->origin = outer;
  return parts_[node] = std::move(parts);
}

const WorkGraph::Facts& WorkGraph::facts_of(int value) {
  while (std::ssize(facts_) <= value) {
    const int next = static_cast<int>(facts_.size());
    const Node& node = producer(next);
    Facts facts{.is_trained = is_trainable(node),
                .has_samples = is_input(node) && !ir_->type(next).shape.empty() &&
                               attr<int64_t>(node.attrs, "batch_dim") >= 0,
                .stage = node.marks ? node.marks->stage : -1};
    for (const int input : node.inputs) {
      facts.is_trained |= facts_[input].is_trained;
      facts.has_samples |= facts_[input].has_samples;
      facts.stage = std::max(facts.stage, facts_[input].stage);
    }
    facts.is_trained &= is_float(dtype(next)) && !node.op->is(kDetached);
    facts_.push_back(facts);
  }
  return facts_[value];
}

// Whether the node itself brings in no huge number.
bool WorkGraph::makes_moderate(const Node& node) const {
  const double huge = huge_for(dtype(node.outputs[0]));
  if (is_input(node)) return false;
  if (const Array* array = is_trainable(node) ? nullptr : array_of(node)) {
    for (int64_t i = 0, size = array->size(); i < size; ++i) {
      if (!(std::abs(array->get(i)) < huge)) return false;
    }
  }
  return std::ranges::all_of(node.attrs, [&](const auto& entry) {
    const auto* real = std::get_if<double>(&entry.second);
    const auto* whole = std::get_if<int64_t>(&entry.second);
    return std::abs(real != nullptr ? *real : whole != nullptr ? *whole : 0.0) < huge;
  });
}

bool WorkGraph::is_moderate(int value) {
  const auto [known, is_new] = moderate_.try_emplace(value, true);
  if (!is_new) return known->second;
  std::vector<int> pending = {value};
  std::set<int> visited = {value};
  while (!pending.empty()) {
    const int next = pending.back();
    pending.pop_back();
    const Node& node = producer(next);
    if (!is_float(dtype(next)) || dtype(next) == DType::kFloat16 || node.op->is(kMatrix)) continue;
    if (!makes_moderate(node)) return known->second = false;
    for (const int input : node.inputs) {
      if (visited.insert(input).second) pending.push_back(input);
    }
  }
  return true;
}

void WorkGraph::undo() {
  ir_->nodes.resize(old_nodes_);
  ir_->values.resize(old_values_);
  std::erase_if(ir_->sources, [&](const auto& source) { return source.second >= old_values_; });
}

int WorkGraph::resolved(int value) const {
  const auto found = replacements_.find(value);
  return found == replacements_.end() ? value : resolved(found->second);
}

std::vector<int> WorkGraph::order(const std::vector<int>& roots) const {
  const auto node_of = [&](int value) { return ir_->values[resolved(value)].node; };
  std::vector<bool> is_live(ir_->nodes.size());
  std::vector<int> pending;
  for (const int root : roots) pending.push_back(node_of(root));
  for (int n = 0; n < old_nodes_; ++n) {
    if (is_variable(ir_->nodes[n]) || !ir_->nodes[n].op->assigned.empty()) pending.push_back(n);
  }
  while (!pending.empty()) {
    const int n = pending.back();
    pending.pop_back();
    if (is_live[n]) continue;
    is_live[n] = true;
    for (const int input : ir_->nodes[n].inputs) pending.push_back(node_of(input));
  }

  // The old nodes keep their order, and what replaces one takes its place.
  std::vector<int> sorted;
  const auto place = [&](const auto& self, int n) -> void {
    if (!is_live[n]) return;
    is_live[n] = false;
    for (const int input : ir_->nodes[n].inputs) self(self, node_of(input));
    sorted.push_back(n);
  };
  for (int n = 0; n < old_nodes_; ++n) place(place, node_of(ir_->nodes[n].outputs[0]));
  return sorted;
}

Rewritten WorkGraph::finish(const std::vector<int>& order) {
  Rewriter rewriter(*ir_);
  for (const int n : order) {
    for (int& input : ir_->nodes[n].inputs) input = resolved(input);
    rewriter.take(std::move(ir_->nodes[n]), ir_->values);
  }
  Rewritten result = rewriter.finish();
  for (const auto& [value, by] : replacements_) result.map[value] = result.map[resolved(by)];
  return result;
}

}  // namespace shardwright::internal::masks
