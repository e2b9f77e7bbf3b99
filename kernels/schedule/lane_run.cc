#include "kernels/schedule/lane_run.h"

#include <cmath>
#include <numeric>

namespace shardwright::internal::codegen {
namespace {

// Adds `scale` times a term to `sum`. False if a factor or the constant overflows.
bool multiply_out(const TermPool& pool, int number, int64_t scale, Linear& sum) {
  const auto add = [&](int64_t& total, int64_t value) {
    return !__builtin_mul_overflow(value, scale, &value) &&
           !__builtin_add_overflow(total, value, &total);
  };
  if (const std::optional<int64_t> value = pool.constant(number)) return add(sum.constant, *value);
  const Term& term = pool[number];
  if (term.code == Code::kAdd)
    return multiply_out(pool, term.args[0], scale, sum) &&
           multiply_out(pool, term.args[1], scale, sum);
  for (int side = 0; term.code == Code::kMul && side < 2; ++side) {
    if (const std::optional<int64_t> factor = pool.constant(term.args[side])) {
      return !__builtin_mul_overflow(scale, *factor, &scale) &&
             multiply_out(pool, term.args[1 - side], scale, sum);
    }
  }
  return add(sum.factors[number], 1);
}

// Whether the pool can regroup a sum of such multiples with no risk of overflow.
bool is_small_multiple(Interval range, int64_t factor) {
  const auto size = [](int64_t value) { return std::abs(static_cast<double>(value)); };
  return std::max(size(range.low), size(range.high)) * size(factor) < 0x1p52;
}

}  // namespace

std::optional<LaneRun> find_lane_run(TermPool& pool, int number, int lane,
                                     const std::set<int>& varying) {
  Linear whole;
  if (!multiply_out(pool, number, 1, whole)) return std::nullopt;
  // The pool cancels the divisions of fused loops among the small parts.
  Linear small;
  Linear large{{}, whole.constant};
  for (const auto& [atom, factor] : whole.factors) {
    if (factor == 0) continue;
    (is_small_multiple(pool.ranges()[atom], factor) ? small : large).factors[atom] = factor;
  }
  small = pool.linear(pool.from_linear(small));
  const auto step = small.factors.extract(lane);
  if (!step || step.mapped() != 1) return std::nullopt;

  constexpr int64_t kLargestAlignment = 1 << 30;
  LaneRun run{pool.apply(Code::kAdd, {pool.from_linear(small), pool.integer(large.constant)}),
              std::gcd(std::gcd(kLargestAlignment, small.constant), large.constant)};
  for (const Linear* part : {&small, &large}) {
    for (const auto& [atom, factor] : part->factors) {
      if (varying.contains(atom)) return std::nullopt;
      run.alignment = std::gcd(run.alignment, factor);
      if (part == &large) run.first = pool.multiply_add(atom, factor, run.first);
    }
  }
  return run;
}

}  // namespace shardwright::internal::codegen
