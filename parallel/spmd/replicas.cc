#include "parallel/spmd/replicas.h"

#include <algorithm>

#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

// Whether IEEE 754 fixes the term's result, or our own code computes it from operations of which
// that is true. Generated code never contracts or reorders them.
bool is_reproducible(const Term& term) {
  if (!is_float(term.type)) return true;
  switch (term.code) {
    case Code::kConstant:
    case Code::kLoad:
    case Code::kCast:
    case Code::kNeg:
    case Code::kAbs:
    case Code::kSqrt:
    case Code::kFloor:
    case Code::kCeil:
    case Code::kRound:
    case Code::kTrunc:
    case Code::kAdd:
    case Code::kSub:
    case Code::kMul:
    case Code::kDiv:
    case Code::kMax:
    case Code::kMin:
    case Code::kSelect:
    case Code::kUniform:
    case Code::kNormal:
    case Code::kStochasticRound:
    case Code::kReduce:
      return true;
    default:
      return false;
  }
}

// A sum's order follows from the shapes in its kernel, and not from the host. But ranks whose
// shards differ in size run different programs, which may fuse the sum with different neighbours.
bool is_reproducible(const SpmdNode& node, bool has_uneven_shards) {
  if (!is_generated(node.node)) return node.free;
  const std::vector<Term>& terms = node.node.body->terms;
  return std::ranges::all_of(terms, [&](const Term& term) {
    // Under mixed precision a GPU takes 1 / x from its hardware, which approximates it.
    const bool may_be_reciprocal = term.code == Code::kDiv && term.type == DType::kFloat32 &&
                                   terms[term.args[0]].code == Code::kConstant;
    if (may_be_reciprocal || term.reducer != nullptr) return false;
    const bool is_sum =
        term.code == Code::kReduce && term.combiner == Combiner::kSum && is_float(term.type);
    // A matmul may become a call of BLAS, whatever op it comes from.
    if (is_sum && (has_uneven_shards || terms[term.args[0]].code == Code::kMul)) return false;
    return is_reproducible(term);
  });
}

bool is_uneven_across_ranks(const DimLayout& dim) {
  return std::ranges::any_of(dim, [](const Factor& factor) {
    return !is_even(factor) && !device_axes(factor.axes).empty();
  });
}

bool includes(const AxisList& axes, Axis axis) { return subtract(axes, {axis}).has_value(); }

// The axes of either list that lie wholly within the other.
AxisList common_axes(const AxisList& a, const AxisList& b) {
  AxisList common;
  for (const Axis axis : joined(a, b)) {
    if (includes(a, axis) && includes(b, axis) && independent(common, {axis}))
      common.push_back(axis);
  }
  return as_set(std::move(common));
}

}  // namespace

AxisList ReplicaAnalysis::divergent_axes(int value) {
  if (stage_ranks_ == 1) return {};
  catch_up();
  return divergent_axes(values_[value], spmd_.values[value].layout);
}

void ReplicaAnalysis::note_identical(int value) {
  catch_up();
  values_[value].everywhere = true;
}

AxisList ReplicaAnalysis::divergent_axes(const Agreement& agreement,
                                         const TensorLayout& layout) const {
  if (agreement.everywhere) return {};
  const AxisList all = {{stage_ranks_, 1}};
  const AxisList replicas =
      subtract(all, as_set(device_axes(joined(sharded_axes(layout), layout.partial))))
          .value_or(all);
  return subtract(replicas, common_axes(replicas, agreement.along)).value_or(replicas);
}

// Feeds, and what lasts from step to step, start out the same everywhere.
void ReplicaAnalysis::catch_up() {
  for (size_t v = values_.size(); v < spmd_.values.size() && !has_uneven_shards_; ++v)
    has_uneven_shards_ = std::ranges::any_of(spmd_.values[v].layout.dims, is_uneven_across_ranks);
  values_.resize(spmd_.values.size());
  for (; nodes_seen_ < spmd_.nodes.size(); ++nodes_seen_) {
    const SpmdNode& node = spmd_.nodes[nodes_seen_];
    const Agreement agreement = node.transfer >= 0 ? after_transfer(node) : after_compute(node);
    for (const int output : node.node.outputs) values_[output] = agreement;
  }
}

ReplicaAnalysis::Agreement ReplicaAnalysis::after_compute(const SpmdNode& node) const {
  if (!is_reproducible(node, has_uneven_shards_)) return {.everywhere = false};
  Agreement result;
  for (const int input : node.node.inputs) {
    const Agreement& given = values_[input];
    if (given.everywhere) continue;
    result = {false, result.everywhere ? given.along : common_axes(result.along, given.along)};
  }
  return result;
}

ReplicaAnalysis::Agreement ReplicaAnalysis::after_transfer(const SpmdNode& node) const {
  const Transfer& transfer = spmd_.transfers[node.transfer];
  const Agreement& given = values_[node.node.inputs[0]];
  Agreement result{false, transfer.group};
  // Two groups may add the same floats in different orders.
  if (transfer.from.partial == transfer.to.partial || !is_float(transfer.dtype)) {
    if (divergent_axes(given, transfer.from).empty()) return {};
    for (const Axis axis : given.along) {
      if (independent(joined(sharded_axes(transfer.from), transfer.from.partial), {axis}))
        result.along.push_back(axis);
    }
  }
  result.along = as_set(std::move(result.along));
  return divergent_axes(result, transfer.to).empty() ? Agreement() : result;
}

}  // namespace shardwright::internal
