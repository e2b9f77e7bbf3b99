// Turns "each step adds to the element that it read" into "each element sums the steps that read
// it", by solving a load's subscripts for the operation's indices.
#include <algorithm>
#include <bit>
#include <numeric>

#include "core/base/array.h"
#include "core/expr/te/bounds.h"
#include "core/expr/te/gradient.h"

namespace shardwright::internal::te {
namespace {

using shardwright::te::floor_divide;

class SubscriptSolver {
 public:
  SubscriptSolver(const Operation& op, int load)
      : op_(op), extents_(op.extents()), indices_(extents_.size()) {
    const std::vector<int> numbers = pooled(op, pool_, whole_ranges(extents_));
    const Tensor& input = op.inputs[op.terms[load].integer];
    for (const int at : op.terms[load].args) {
      const Interval whole{0, input.shape()[subscripts_.size()] - 1};
      const bool clamps = Access::boundary(input) == Boundary::kClamp;
      subscripts_.push_back(clamps ? pool_.clamp(numbers[at], whole) : numbers[at]);
    }
    free_ = free_indices({.terms = pool_.terms()});
  }

  Expr run(const Axes& element, const std::function<Expr(const Exprs&)>& contribution) {
    std::vector<size_t> dims(subscripts_.size());
    std::iota(dims.begin(), dims.end(), 0);
    std::ranges::stable_sort(dims, {},
                             [&](size_t d) { return std::popcount(free_[subscripts_[d]]); });
    for (const size_t d : dims) {
      const int64_t size = variable_of(element[d]).range.size();
      const Term& at = pool_[subscripts_[d]];
      // A plain subscript stays one, so that the gradient can be sharded as the operation is.
      if (at.code == Code::kIndex && !indices_[at.integer] && size <= extents_[at.integer]) {
        indices_[at.integer] = element[d];
      } else if (size > 1) {
        solve(subscripts_[d], element[d]);
      }
    }
    Exprs at;
    for (int64_t k = 0; k < std::ssize(extents_); ++k) at.push_back(index(k));
    return reduce_sum(if_then_else(all(conditions_), contribution(at), false), summed_);
  }

 private:
  Expr summed(int64_t begin, int64_t end) {
    return summed_.emplace_back(shardwright::te::reduce_axis({begin, end}));
  }

  // An index that has not been solved for when it is first needed is summed over.
  Expr index(int64_t k) {
    if (!indices_[k]) indices_[k] = summed(0, extents_[k]);
    return indices_[k].value();
  }

  Expr value(int term) {
    return Expander(pool_.terms(), op_.inputs, [&](int64_t k) { return index(k); })(term);
  }

  bool is_open(int term) const {
    for (size_t k = 0; k < indices_.size(); ++k) {
      if (!indices_[k] && (free_[term] >> k & 1) != 0) return true;
    }
    return false;
  }

  void solve(int term, const Expr& target) {
    const Linear& sum = pool_.linear(term);
    if (is_open(term) && !sum.factors.contains(term)) return solve_sum(sum, target);
    if (!is_open(term) || !invert(pool_[term], target))
      conditions_.push_back(value(term) == target);
  }

  // Solves for the part that has the most values, which leaves the least to sum over.
  void solve_sum(const Linear& sum, Expr target) {
    const auto worth = [&](const auto& part) {
      const Interval range = pool_.ranges()[part.first];
      return is_open(part.first) && is_bounded(range) ? range.high - range.low : -1;
    };
    const auto [pivot, factor] = *std::ranges::max_element(sum.factors, {}, worth);
    if (sum.constant != 0) target = target - sum.constant;
    for (const auto& [atom, multiple] : sum.factors) {
      if (atom != pivot) target = target - value(atom) * multiple;
    }
    if (factor < 0) target = -target;
    if (std::abs(factor) > 1) {
      conditions_.push_back(target % std::abs(factor) == 0);
      target = floor_divide(target, std::abs(factor));
    }
    solve(pivot, target);
  }

  static bool is_bounded(Interval range) { return contains({-kMaxElements, kMaxElements}, range); }

  // A function that is many to one gets an axis over the arguments that give the target.
  bool invert(const Term& term, const Expr& target) {
    if (term.code == Code::kIndex) {
      conditions_.push_back(target >= 0 && target < extents_[term.integer]);
      indices_[term.integer] = target;
      return true;
    }
    if (term.code == Code::kLoad || term.args.size() != 2) return false;
    const bool is_extreme = term.code == Code::kMin || term.code == Code::kMax;
    const size_t first = is_extreme && pool_.constant(term.args[0]) ? 1 : 0;
    const int x = term.args[first];
    const std::optional<int64_t> known = pool_.constant(term.args[1 - first]);
    const Interval range = pool_.ranges()[x];
    if (!known || !is_bounded(range) || (!is_extreme && *known <= 0)) return false;
    const int64_t n = *known;
    if (term.code == Code::kDiv || term.code == Code::kFloorDiv) {
      solve(x, target * n + summed(0, n));
    } else if (term.code == Code::kMod || term.code == Code::kFloorMod) {
      const Interval turns = range_of_subscript(Code::kFloorDiv, range, {n, n});
      conditions_.push_back(target >= 0 && target < n);
      solve(x, summed(turns.low, turns.high + 1) * n + target);
    } else if (is_extreme) {
      const bool is_min = term.code == Code::kMin;
      const Expr past = is_min ? summed(0, range.high - n + 1) : summed(range.low - n, 1);
      conditions_.push_back((is_min ? target <= n : target >= n) && (past == 0 || target == n));
      solve(x, target + past);
    } else {
      return false;
    }
    return true;
  }

  const Operation& op_;
  Shape extents_;
  TermPool pool_;
  std::vector<uint64_t> free_;
  std::vector<int> subscripts_;
  std::vector<std::optional<Expr>> indices_;
  Axes summed_;
  Exprs conditions_;
};

}  // namespace

Tensor scatter(const Operation& op, int load,
               const std::function<Expr(const Exprs&)>& contribution) {
  return shardwright::te::compute(
      op.inputs[op.terms[load].integer].shape(),
      [&](const Axes& element) { return SubscriptSolver(op, load).run(element, contribution); },
      op.name + ".grad");
}

}  // namespace shardwright::internal::te
