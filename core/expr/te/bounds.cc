#include "core/expr/te/bounds.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/base/error.h"

namespace shardwright::internal::te {
namespace {

// This bound is past any tensor's size, and exact in a long double's sums.
constexpr int64_t kFar = int64_t{1} << 62;
// A term that is reached under more sets of conditions than this is taken as unconditional.
constexpr size_t kMostPaths = 64;

// Sums that are known not to be negative.
using Facts = std::vector<Linear>;

Linear plus(Linear a, const Linear& b, int64_t sign) {
  a.constant = static_cast<int64_t>(
      std::clamp<__int128>(__int128{a.constant} + __int128{sign} * b.constant, -kFar, kFar));
  for (const auto& [atom, factor] : b.factors) {
    if ((a.factors[atom] += sign * factor) == 0) a.factors.erase(atom);
  }
  return a;
}

Interval meet(Interval a, Interval b) { return {std::max(a.low, b.low), std::min(a.high, b.high)}; }

// Intervals under some facts. An empty one means that they cannot all hold.
class Ranges {
 public:
  Ranges(const TermPool& pool, const Facts& facts) : pool_(pool), facts_(facts) {}

  Interval of(int term) {
    const Linear& sum = pool_.linear(term);
    Interval range = of(sum);
    for (const Linear& fact : facts_) {
      if (fact.factors.size() < 2) continue;
      range = meet(range, {of(plus(sum, fact, -1)).low, of(plus(sum, fact, 1)).high});
    }
    return range;
  }

  bool can_hold() {
    return std::ranges::all_of(facts_, [&](const Linear& fact) { return of(fact).high >= 0; }) &&
           !is_empty_;
  }

 private:
  Interval of(const Linear& sum) {
    long double low = sum.constant;
    long double high = low;
    for (const auto& [atom, factor] : sum.factors) {
      const Interval range = of_atom(atom);
      low += static_cast<long double>(factor) * (factor > 0 ? range.low : range.high);
      high += static_cast<long double>(factor) * (factor > 0 ? range.high : range.low);
    }
    const auto near = [](long double x) {
      return static_cast<int64_t>(std::clamp<long double>(x, -kFar, kFar));
    };
    return {near(low), near(high)};
  }

  Interval of_atom(int atom) {
    // The range so far is recorded first, which ends the recursion if the facts form a cycle.
    const auto [known, is_new] = atoms_.try_emplace(atom, pool_.ranges()[atom]);
    Interval& range = known->second;
    if (!is_new) return range;
    for (const Linear& fact : facts_) {
      if (fact.factors.size() != 1 || !fact.factors.contains(atom)) continue;
      const int64_t factor = fact.factors.at(atom);
      const int64_t size = std::abs(factor);
      const int64_t edge =
          range_of_subscript(Code::kFloorDiv, {fact.constant, fact.constant}, {size, size}).low;
      range = meet(range, factor > 0 ? Interval{.low = -edge} : Interval{.high = edge});
    }
    const Term& term = pool_[atom];
    if (term.type == DType::kInt64 && term.code > Code::kCast && term.args.size() < 3) {
      const Interval a = of(term.args[0]);
      const Interval b = of(term.args.back());
      if (a.low <= a.high && b.low <= b.high)
        range = meet(range, range_of_subscript(term.code, a, b));
    }
    is_empty_ = is_empty_ || range.low > range.high;
    return range;
  }

  const TermPool& pool_;
  const Facts& facts_;
  std::map<int, Interval> atoms_;
  bool is_empty_ = false;
};

class ReadFinder {
 public:
  ReadFinder(const Operation& op, const std::vector<Interval>& ranges)
      : op_(op), numbers_(pooled(op, pool_, ranges)), paths_(op.terms.size()) {}

  std::map<int, Read> run() {
    const Shape extents = op_.extents();
    if (element_count(extents) > 0) {
      for (const int result : op_.results) paths_[result].emplace();
    }
    std::map<int, Read> reads;
    for (int t = static_cast<int>(op_.terms.size()); t-- > 0;) {
      const Term& term = op_.terms[t];
      if (paths_[t].size() > kMostPaths || paths_[t].contains({})) paths_[t] = {Path()};
      if (term.code == Code::kLoad) reads[t] = read_of(term, paths_[t]);
      for (size_t k = 0; k < term.args.size(); ++k) {
        for (Path path : paths_[t]) {
          if (term.code == Code::kSelect && k > 0) path.emplace(numbers_[term.args[0]], k == 1);
          paths_[term.args[k]].insert(std::move(path));
        }
      }
    }
    return reads;
  }

 private:
  // The conditions under which a term is reached, each with its truth value.
  using Path = std::set<std::pair<int, bool>>;

  // The facts that hold on `path`, with all that follows from each of its conditions.
  std::optional<Facts> facts_of(Path path) {
    Facts facts;
    for (std::vector pending(path.begin(), path.end()); !pending.empty();) {
      const auto [condition, holds] = pending.back();
      pending.pop_back();
      if (pool_.constant(condition) == (holds ? 0 : 1)) return std::nullopt;
      const Term term = pool_[condition];
      if (term.code == Code::kNot || term.code == (holds ? Code::kAnd : Code::kOr)) {
        for (const int arg : term.args) {
          const std::pair implied(arg, holds != (term.code == Code::kNot));
          if (path.insert(implied).second) pending.push_back(implied);
        }
      } else if (term.code >= Code::kLess && term.code <= Code::kEqual) {
        add_comparison(term, holds, facts);
      }
    }
    return facts;
  }

  void add_comparison(const Term& term, bool holds, Facts& facts) {
    const DType type = pool_[term.args[0]].type;
    if (!is_integer(type) || type == DType::kUInt64) return;
    const auto side = [&](int arg) {
      const int wide = pool_.add({Code::kCast, DType::kInt64, {arg}});
      return pool_.linear(wide);
    };
    const Linear a = side(term.args[0]);
    const Linear gap = plus(side(term.args[1]), a, -1);
    const Linear one{{}, 1};
    if (term.code == Code::kEqual) {
      if (holds) facts.insert(facts.end(), {gap, plus({}, gap, -1)});
      return;
    }
    const Linear fact = holds ? gap : plus({}, gap, -1);
    facts.push_back((term.code == Code::kLess) == holds ? plus(fact, one, -1) : fact);
  }

  Read read_of(const Term& load, const std::set<Path>& paths) {
    Read read;
    const Facts none;
    for (const int at : load.args) read.evaluated.push_back(Ranges(pool_, none).of(numbers_[at]));
    for (const Path& path : paths) {
      const std::optional<Facts> facts = facts_of(path);
      if (!facts) continue;
      Ranges ranges(pool_, *facts);
      std::vector<Interval> box;
      for (const int at : load.args) box.push_back(ranges.of(numbers_[at]));
      const auto is_empty = [](Interval range) { return range.low > range.high; };
      if (!ranges.can_hold() || std::ranges::any_of(box, is_empty)) continue;
      for (size_t d = 0; read.used && d < box.size(); ++d) box[d] = join(box[d], (*read.used)[d]);
      read.used = box;
    }
    return read;
  }

  const Operation& op_;
  TermPool pool_;
  std::vector<int> numbers_;
  std::vector<std::set<Path>> paths_;  // For each term, the ways in which a result depends on it.
};

void check_read(const Operation& op, const Tensor& input, const std::vector<Interval>& used) {
  for (size_t d = 0; d < used.size(); ++d) {
    const int64_t size = input.shape()[d];
    if (contains({0, size - 1}, used[d])) continue;
    if (Access::boundary(input) != Boundary::kRefuse && size > 0) continue;
    constexpr int64_t kUnknown = int64_t{1} << 31;
    const std::string where = used[d].low <= -kUnknown || used[d].high >= kFar
                                  ? "at a subscript that may have any value"
                                  : fmt::format("from {} to {}", used[d].low, used[d].high);
    throw ValueError(fmt::format(
        "\"{}\" reads \"{}\" out of bounds: on axis {} {}, but that axis runs from 0 to {}. Guard "
        "the read with if_then_else, or give \"{}\" a boundary, zero or clamp.",
        op.name, input.name(), d, where, size - 1, input.name()));
  }
}

}  // namespace

std::vector<int> pooled(const Operation& op, TermPool& pool, const std::vector<Interval>& ranges) {
  std::vector<int> numbers;
  for (Term term : op.terms) {
    for (int& arg : term.args) arg = numbers[arg];
    numbers.push_back(term.code == Code::kIndex ? pool.variable(term.integer, ranges[term.integer])
                                                : pool.add(term));
  }
  return numbers;
}

std::map<int, Read> reads_of(const Operation& op, const std::vector<Interval>& ranges) {
  return ReadFinder(op, ranges).run();
}

std::vector<Interval> whole_ranges(const Shape& shape) {
  std::vector<Interval> ranges;
  for (const int64_t size : shape) ranges.push_back({0, std::max<int64_t>(size - 1, 0)});
  return ranges;
}

void check_bounds(const Tensors& tensors) {
  for (const auto& op : operations_behind(tensors)) {
    // The reads of one tensor are reported together.
    std::map<int64_t, std::vector<Interval>> boxes;
    for (const auto& [term, read] : reads_of(*op, whole_ranges(op->extents()))) {
      if (!read.used) continue;
      std::vector<Interval>& box =
          boxes.try_emplace(op->terms[term].integer, *read.used).first->second;
      for (size_t d = 0; d < box.size(); ++d) box[d] = join(box[d], (*read.used)[d]);
    }
    for (const auto& [input, box] : boxes) check_read(*op, op->inputs[input], box);
  }
}

}  // namespace shardwright::internal::te
