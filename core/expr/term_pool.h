// Terms that are simplified and shared as they are made.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "core/expr/compute.h"

namespace shardwright::internal {

// The values that an integer or bool term can take, both ends included. Those of a uint64 are
// its bits.
struct Interval {
  int64_t low = std::numeric_limits<int64_t>::min();
  int64_t high = std::numeric_limits<int64_t>::max();
};

// What a product, a quotient, a remainder, an extreme or a magnitude of int64s can be.
Interval range_of_subscript(Code code, Interval a, Interval b);

// A constant plus multiples of terms that are not themselves sums.
struct Linear {
  std::map<int, int64_t> factors;
  int64_t constant = 0;
};

// Keeps int64 arithmetic in one normal form, so that an offset's strides can be read off it and the
// divisions of fused loops cancel. Folds what intervals decide, and never rewrites float
// arithmetic.
class TermPool {
 public:
  // The number of a term with the value of `term`, whose arguments are in this pool.
  int add(Term term);

  int integer(int64_t value, DType type = DType::kInt64);
  int real(double value, DType type);
  // The kIndex term `number`, or a constant if `range` has one value.
  int variable(int64_t number, Interval range, DType type = DType::kInt64);
  // An operation whose type follows from its arguments.
  int apply(Code code, TermList args);
  // a * factor + b.
  int multiply_add(int a, int64_t factor, int b);
  int from_linear(Linear sum);
  // The term, kept within `range`.
  int clamp(int term, Interval range);

  const Term& operator[](int term) const { return terms_[term]; }
  const std::vector<Term>& terms() const { return terms_; }
  const std::vector<Interval>& ranges() const { return ranges_; }
  const Linear& linear(int term) const { return linears_[term]; }
  std::optional<int64_t> constant(int term) const;

 private:
  using Key =
      std::tuple<Code, DType, TermList, int64_t, uint64_t, Combiner, uint8_t, const Reducer*>;

  int intern(Term term, Interval range, std::optional<Linear> sum = std::nullopt);
  std::optional<Linear> as_linear(const Term& term) const;
  std::optional<int> divide(const Term& term);
  std::optional<int> decide(const Term& term);
  bool cancel_division(Linear& sum) const;
  Interval range_of(const Linear& sum) const;
  Interval range_of(const Term& term) const;
  bool is_ordered(int term) const;
  double magnitude(int term) const;

  std::vector<Term> terms_;
  std::vector<Interval> ranges_;
  std::vector<Linear> linears_;
  std::map<Key, int> numbers_;
};

}  // namespace shardwright::internal
