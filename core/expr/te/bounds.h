// Which elements an operation reads.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "core/expr/te/nodes.h"
#include "core/expr/term_pool.h"

namespace shardwright::internal::te {

// What one load's subscripts can be.
struct Read {
  // The ranges in which its value is used, under the conditions around it. Nothing if it never is.
  std::optional<std::vector<Interval>> used;
  // The ranges whatever the conditions are, since both sides of a choice may be evaluated.
  std::vector<Interval> evaluated;
};

// What each load reads, by its term, while the operation's indices are in `ranges`.
std::map<int, Read> reads_of(const Operation& op, const std::vector<Interval>& ranges);

// The ranges from 0 to the last element of each dimension.
std::vector<Interval> whole_ranges(const Shape& shape);

inline bool contains(Interval outer, Interval inner) {
  return outer.low <= inner.low && inner.high <= outer.high;
}

inline Interval join(Interval a, Interval b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

// Throws a ValueError if one of these, or a tensor behind them, may read out of bounds.
void check_bounds(const Tensors& tensors);

// The pool's number for each of an operation's terms. Its indices are variables in `ranges`.
std::vector<int> pooled(const Operation& op, TermPool& pool, const std::vector<Interval>& ranges);

}  // namespace shardwright::internal::te
