#include "core/expr/term_pool.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/base/promotion.h"

namespace shardwright::internal {
namespace {

// Sums below this cannot overflow however they are regrouped. Larger ones are left as written.
constexpr double kSafeMagnitude = 0x1p60;

void accumulate(Linear& sum, const Linear& part, int64_t scale) {
  sum.constant += part.constant * scale;
  for (const auto& [atom, factor] : part.factors) {
    if ((sum.factors[atom] += factor * scale) == 0) sum.factors.erase(atom);
  }
}

Interval range_of_type(DType type) {
  if (is_float(type) || type == DType::kUInt64) return {};
  return {lowest_of(type), static_cast<int64_t>(highest_of(type))};
}

// The truth of a comparison, as an interval.
Interval truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

}  // namespace

Interval range_of_subscript(Code code, Interval a, Interval b) {
  const auto size = [](Interval x) {
    return std::max(std::abs(static_cast<double>(x.low)), std::abs(static_cast<double>(x.high)));
  };
  const auto corners = [&](const auto& function) {
    const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                          function(a.high, b.low), function(a.high, b.high)});
    return Interval{low, high};
  };
  if ((code == Code::kMod || code == Code::kFloorMod) && b.low > 0)
    return {0, a.low >= 0 ? std::min(a.high, b.high - 1) : b.high - 1};
  if ((code == Code::kDiv || code == Code::kFloorDiv) && b.low > 0)
    return corners([](int64_t x, int64_t n) { return x / n - (x % n < 0 ? 1 : 0); });
  if (code == Code::kMin) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (code == Code::kMax) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (code == Code::kMul && size(a) * size(b) < kSafeMagnitude) return corners(std::multiplies<>());
  if (code == Code::kAbs && size(a) < kSafeMagnitude)
    return {std::max({a.low, -a.high, int64_t{0}}), std::max(-a.low, a.high)};
  return {};
}

int TermPool::add(Term term) {
  if (term.code == Code::kConstant) {
    return is_float(term.type) ? real(term.real, term.type) : integer(term.integer, term.type);
  }
  if ((term.code == Code::kFloorDiv || term.code == Code::kFloorMod) &&
      term.type == DType::kInt64 && ranges_[term.args[0]].low >= 0 &&
      ranges_[term.args[1]].low > 0) {
    term.code = term.code == Code::kFloorDiv ? Code::kDiv : Code::kMod;
  }
  if (std::optional<Linear> sum = as_linear(term)) return from_linear(*sum);
  if (std::optional<int> same = divide(term)) return *same;
  if (std::optional<int> same = decide(term)) return *same;
  const Interval range = range_of(term);
  if (range.low == range.high) return integer(range.low, term.type);
  return intern(std::move(term), range);
}

int TermPool::integer(int64_t value, DType type) {
  return intern({.type = type, .integer = value}, {value, value}, Linear{{}, value});
}

int TermPool::real(double value, DType type) { return intern({.type = type, .real = value}, {}); }

int TermPool::variable(int64_t number, Interval range, DType type) {
  if (range.low == range.high) return integer(range.low, type);
  return intern({.code = Code::kIndex, .type = type, .integer = number}, range);
}

int TermPool::apply(Code code, TermList args) {
  const bool compares = code == Code::kLess || code == Code::kLessEqual || code == Code::kEqual;
  const DType type = compares ? DType::kBool : terms_[args.back()].type;
  return add({.code = code, .type = type, .args = std::move(args)});
}

int TermPool::multiply_add(int a, int64_t factor, int b) {
  return apply(Code::kAdd, {apply(Code::kMul, {a, integer(factor)}), b});
}

int TermPool::clamp(int term, Interval range) {
  return apply(Code::kMax, {apply(Code::kMin, {term, integer(range.high)}), integer(range.low)});
}

int TermPool::from_linear(Linear sum) {
  while (cancel_division(sum)) {
  }
  int result = -1;
  Linear so_far;
  const auto append = [&](int part) {
    accumulate(so_far, linears_[part], 1);
    result = result < 0
                 ? part
                 : intern({.code = Code::kAdd, .args = {result, part}}, range_of(so_far), so_far);
  };
  for (const auto& [atom, factor] : sum.factors) {
    const Linear part{{{atom, factor}}};
    append(factor == 1 ? atom
                       : intern({.code = Code::kMul, .args = {atom, integer(factor)}},
                                range_of(part), part));
  }
  if (sum.constant != 0 || result < 0) append(integer(sum.constant));
  return result;
}

std::optional<int64_t> TermPool::constant(int term) const {
  if (ranges_[term].low != ranges_[term].high) return std::nullopt;
  return ranges_[term].low;
}

int TermPool::intern(Term term, Interval range, std::optional<Linear> sum) {
  const int next = static_cast<int>(terms_.size());
  const auto [place, is_new] = numbers_.try_emplace(
      {term.code, term.type, term.args, term.integer, std::bit_cast<uint64_t>(term.real),
       term.combiner, term.component, term.reducer},
      next);
  if (is_new) {
    terms_.push_back(std::move(term));
    ranges_.push_back(range);
    linears_.push_back(sum ? std::move(*sum) : Linear{{{next, 1}}});
  }
  return place->second;
}

std::optional<Linear> TermPool::as_linear(const Term& term) const {
  if (term.type != DType::kInt64 || term.args.empty()) return std::nullopt;
  int a = term.args.front();
  int b = term.args.back();
  Linear sum;
  if (term.code == Code::kMul) {
    if (constant(a)) std::swap(a, b);
    const std::optional<int64_t> scale = constant(b);
    if (!scale || magnitude(a) * magnitude(b) > kSafeMagnitude) return std::nullopt;
    accumulate(sum, linears_[a], *scale);
    return sum;
  }
  if (term.code != Code::kAdd && term.code != Code::kSub && term.code != Code::kNeg) {
    return std::nullopt;
  }
  if (magnitude(a) + magnitude(b) > kSafeMagnitude) return std::nullopt;
  if (term.code != Code::kNeg) sum = linears_[a];
  accumulate(sum, linears_[b], term.code == Code::kAdd ? 1 : -1);
  return sum;
}

// With x = g * high + low, 0 <= low < g and n = g * m:
// x / n = high / m, and x % n = g * (high % m) + low.
std::optional<int> TermPool::divide(const Term& term) {
  if (term.type != DType::kInt64 || (term.code != Code::kDiv && term.code != Code::kMod)) {
    return std::nullopt;
  }
  const int x = term.args[0];
  const int64_t n = constant(term.args[1]).value_or(0);
  if (n <= 0 || ranges_[x].low < 0 || magnitude(x) > kSafeMagnitude) return std::nullopt;
  if (n == 1) return term.code == Code::kDiv ? x : integer(0);

  const Linear whole = linears_[x];
  std::vector<int64_t> grains{n};
  for (const auto& [atom, factor] : whole.factors) grains.push_back(std::gcd(n, factor));
  std::sort(grains.rbegin(), grains.rend());
  for (const int64_t grain : grains) {
    if (grain == 1) break;
    Linear high{{}, whole.constant / grain};
    Linear low{{}, whole.constant % grain};
    for (const auto& [atom, factor] : whole.factors) {
      const bool divides = factor % grain == 0;
      (divides ? high : low).factors[atom] = divides ? factor / grain : factor;
    }
    if (range_of(low).low < 0 || range_of(low).high >= grain || range_of(high).low < 0) continue;
    const int part = apply(term.code, {from_linear(high), integer(n / grain)});
    return term.code == Code::kDiv ? part : multiply_add(part, grain, from_linear(low));
  }
  return std::nullopt;
}

// The argument that a term is known to equal.
std::optional<int> TermPool::decide(const Term& term) {
  const TermList& args = term.args;
  switch (term.code) {
    case Code::kCast:
      if (terms_[args[0]].type == term.type) return args[0];
      break;
    case Code::kSelect:
      if (const std::optional<int64_t> known = constant(args[0])) return args[*known != 0 ? 1 : 2];
      if (args[1] == args[2]) return args[1];
      break;
    case Code::kMin:
    case Code::kAnd:
    case Code::kMax:
    case Code::kOr: {
      const bool is_bitwise = term.code == Code::kAnd || term.code == Code::kOr;
      if ((is_bitwise && term.type != DType::kBool) || !is_ordered(args[0]) || !is_ordered(args[1]))
        break;
      const int least = term.code == Code::kMin || term.code == Code::kAnd ? 0 : 1;
      if (ranges_[args[0]].high <= ranges_[args[1]].low) return args[least];
      if (ranges_[args[1]].high <= ranges_[args[0]].low) return args[1 - least];
      break;
    }
    default:
      break;
  }
  return std::nullopt;
}

// Rewrites one c * n * (x / n) + c * (x % n) as c * x.
bool TermPool::cancel_division(Linear& sum) const {
  for (const auto& [remainder, factor] : sum.factors) {
    const Term& term = terms_[remainder];
    if (term.code != Code::kMod || magnitude(term.args[0]) > kSafeMagnitude) continue;
    const int64_t n = constant(term.args[1]).value_or(0);
    for (const auto& [quotient, multiple] : sum.factors) {
      if (terms_[quotient].code != Code::kDiv || terms_[quotient].args != term.args) continue;
      if (n <= 0 || multiple % n != 0 || multiple / n != factor) continue;
      const Linear cancelled{{{remainder, factor}, {quotient, multiple}}};
      accumulate(sum, linears_[term.args[0]], factor);
      accumulate(sum, cancelled, -1);
      return true;
    }
  }
  return false;
}

Interval TermPool::range_of(const Linear& sum) const {
  Interval range{sum.constant, sum.constant};
  for (const auto& [atom, factor] : sum.factors) {
    range.low += factor * (factor > 0 ? ranges_[atom].low : ranges_[atom].high);
    range.high += factor * (factor > 0 ? ranges_[atom].high : ranges_[atom].low);
  }
  return range;
}

// A float term has the whole interval, which decides nothing.
Interval TermPool::range_of(const Term& term) const {
  const Interval whole = range_of_type(term.type);
  if (is_float(term.type) || term.args.empty()) return whole;
  const Interval a = ranges_[term.args[term.code == Code::kSelect ? 1 : 0]];
  const Interval b = ranges_[term.args.back()];
  const bool reads_bits =
      term.code == Code::kCast || term.code == Code::kEqual || term.code == Code::kSelect;
  if (!reads_bits && (!is_ordered(term.args[0]) || !is_ordered(term.args.back()))) return whole;
  switch (term.code) {
    case Code::kCast:
      return a.low >= whole.low && a.high <= whole.high ? a : whole;
    case Code::kNot:
      return truth(a.high == 0, a.low == 1);
    case Code::kLess:
      return truth(a.high < b.low, a.low >= b.high);
    case Code::kLessEqual:
      return truth(a.high <= b.low, a.low > b.high);
    case Code::kEqual:
      return truth(a.low == b.high && a.high == b.low, a.high < b.low || b.high < a.low);
    case Code::kMin:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Code::kMax:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Code::kSelect:
      return {std::min(a.low, b.low), std::max(a.high, b.high)};
    case Code::kDiv:
      return a.low >= 0 && b.low > 0 ? Interval{a.low / b.high, a.high / b.low} : whole;
    case Code::kMod:
      return b.low > 0 ? Interval{a.low >= 0 ? 0 : 1 - b.high, b.high - 1} : whole;
    default:
      return term.type == DType::kInt64 ? range_of_subscript(term.code, a, b) : whole;
  }
}

// Whether a term's values lie in the order of its interval, which for a uint64 holds their bits.
bool TermPool::is_ordered(int term) const {
  return terms_[term].type != DType::kUInt64 || ranges_[term].low >= 0;
}

// A bound on the size of every part of a term's linear form.
double TermPool::magnitude(int term) const {
  const auto size = [](int64_t value) { return std::abs(static_cast<double>(value)); };
  double total = size(linears_[term].constant);
  for (const auto& [atom, factor] : linears_[term].factors) {
    total += size(factor) * std::max(size(ranges_[atom].low), size(ranges_[atom].high));
  }
  return total;
}

}  // namespace shardwright::internal
