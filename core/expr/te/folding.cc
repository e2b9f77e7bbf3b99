#include "core/expr/te/folding.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/expr/scalar.h"

namespace shardwright {
namespace internal::te {
namespace {

using Tuple = std::vector<Scalar>;
using shardwright::te::if_then_else;

Exprs cast_like(Exprs values, const Exprs& models, std::string_view what) {
  if (values.size() != models.size()) {
    throw ValueError(fmt::format("a reduction of {} value(s) has {} in its {}", models.size(),
                                 values.size(), what));
  }
  for (size_t k = 0; k < values.size(); ++k) values[k] = values[k].astype(widen(models[k].dtype()));
  return values;
}

const Reducer* trace(const Combine& combine, const Exprs& identities) {
  if (identities.empty() || identities.size() > kMaxComponents)
    throw ValueError(fmt::format("a reduction has from 1 to {} values", kMaxComponents));
  Reducer reducer;
  std::array<Exprs, 2> sides;
  for (int64_t k = 0; k < 2 * std::ssize(identities); ++k) {
    const DType type = identities[k % identities.size()].dtype();
    sides.at(k / identities.size()).push_back(Access::make({{Code::kArgument, type, {}, k}}));
  }
  Flattener flat([](const Expr&, Flattener&) -> int {
    throw ValueError("a reduction's combining function may use only its arguments and constants");
  });
  for (const Expr& part : cast_like(combine(sides[0], sides[1]), identities, "combined value"))
    reducer.results.push_back(flat.term_of(part));
  reducer.terms = flat.terms();
  for (const Expr& identity : identities) {
    reducer.identities.push_back(Access::node(identity).term);
    if (reducer.identities.back().code != Code::kConstant)
      throw ValueError("a reduction's identity must be a constant");
  }
  return intern(reducer);
}

// The combiner that a collective would use for one part, if there is one. C widens small integers
// before it adds them, which changes nothing.
std::optional<Combiner> recognise(const Reducer& reducer, size_t part) {
  const DType type = reducer.identities[part].type;
  const auto bare = [&](int number) -> const Term& {
    const Term& term = reducer.terms[number];
    const bool passes = term.code == Code::kCast && !is_float(type) && !is_float(term.type) &&
                        !is_float(reducer.terms[term.args[0]].type) &&
                        (number == reducer.results[part] || size_of(term.type) > size_of(type));
    return passes ? reducer.terms[term.args[0]] : term;
  };
  const Term& result = bare(reducer.results[part]);
  if (result.args.size() != 2) return std::nullopt;
  const Term& a = bare(result.args[0]);
  const Term& b = bare(result.args[1]);
  if (a.code != Code::kArgument || b.code != Code::kArgument ||
      std::min(a.integer, b.integer) != part ||
      std::max(a.integer, b.integer) != part + reducer.results.size()) {
    return std::nullopt;
  }
  const Code code = result.code;
  if (type == DType::kBool && (code == Code::kAdd || code == Code::kOr)) return Combiner::kMax;
  if (type == DType::kBool && (code == Code::kMul || code == Code::kAnd)) return Combiner::kMin;
  for (const Combiner combiner : {Combiner::kSum, Combiner::kMax, Combiner::kMin}) {
    if (code == code_of(combiner)) return combiner;
  }
  return std::nullopt;
}

Folding folding_of(const Reducer* reducer) {
  const std::optional<Combiner> first = recognise(*reducer, 0);
  bool alike = true;
  for (size_t part = 1; part < reducer->results.size(); ++part)
    alike = alike && recognise(*reducer, part) == first;
  return first && alike ? Folding{*first} : Folding{Combiner::kCustom, reducer};
}

// Tries a combining function on small numbers from 1 up, which also serve as counts.
class CombinerTrial {
 public:
  explicit CombinerTrial(const Reducer* reducer) : term_{.reducer = reducer} {
    for (const Term& each : reducer->identities) identity_.push_back({each.real, each.integer});
  }

  void check_order() {
    for (int round = 0; round < kRounds; ++round) {
      const Tuple a = draw();
      const Tuple b = draw();
      const Tuple c = draw();
      const char* fault = !agree(f(a, b), f(b, a)) ? "a with b is not b with a"
                          : !agree(f(f(a, b), c), f(a, f(b, c)))
                              ? "the grouping of three values matters"
                              : nullptr;
      if (fault == nullptr) continue;
      throw ValueError(fmt::format(
          "the combining function must be commutative and associative, as both its arguments are "
          "partial results, but {}. Do the work on one element before the reduction.",
          fault));
    }
  }

  bool identity_is_idempotent() const { return agree(identity_, f(identity_, identity_), true); }

  bool identity_is_neutral() {
    bool neutral = identity_is_idempotent();
    for (int round = 0; round < kRounds && neutral; ++round) {
      const Tuple a = draw();
      neutral = agree(a, f(identity_, a), true) && agree(a, f(a, identity_), true);
    }
    return neutral;
  }

 private:
  static constexpr int kRounds = 24;

  Tuple f(const Tuple& a, const Tuple& b) const { return internal::combine(term_, a, b); }

  // The integers in a tuple differ, or they would make ties that real data lacks.
  Tuple draw() {
    Tuple tuple;
    for (const Term& part : term_.reducer->identities) {
      const auto bits = static_cast<int64_t>(random_() >> 8);
      if (is_float(part.type)) {
        tuple.push_back(of_real(1 + static_cast<double>(bits % 4096) / 2048));
      } else {
        drawn_ = (drawn_ + 1 + bits % 3) % 11;
        tuple.push_back(of_integer(part.type == DType::kBool ? bits % 2 : 1 + drawn_));
      }
    }
    return tuple;
  }

  static bool agree(const Tuple& x, const Tuple& y, bool nan_differs = false) {
    return std::ranges::equal(x, y, [&](Scalar a, Scalar b) {
      if (std::isnan(a.real) || std::isnan(b.real)) return !nan_differs;
      return a.integer == b.integer &&
             (a.real == b.real || std::abs(a.real - b.real) <= 1e-6 * (1 + std::abs(b.real)));
    });
  }

  Term term_;
  Tuple identity_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run must agree.
  int64_t drawn_ = 0;
};

// Folds with one more part in the tuple, which says whether a partial result has any element in it.
Exprs fold_flagged(const Folding& folding, Exprs values, const Axes& axes) {
  // A flag as wide as the values keeps to their vector lanes.
  const DType flag = size_of(values[0].dtype()) == 8 ? DType::kInt64 : DType::kInt32;
  values.push_back(Expr(1).astype(flag));
  const Combine flagged = [&](const Exprs& a, const Exprs& b) {
    Exprs both = combine(folding, {a.begin(), a.end() - 1}, {b.begin(), b.end() - 1});
    for (size_t k = 0; k < both.size(); ++k)
      both[k] = if_then_else(a.back(), if_then_else(b.back(), both[k], a[k]), b[k]);
    both.push_back(a.back() | b.back());
    return both;
  };
  const Reducer* reducer = trace(flagged, cast_like(Exprs(values.size(), 0), values, ""));
  Exprs parts = fold({Combiner::kCustom, reducer}, values, axes);
  parts.pop_back();
  return parts;
}

Expr fold_one(Combiner combiner, Expr value, const Axes& axes) {
  if (combiner == Combiner::kSum && value.dtype() == DType::kBool)
    value = value.astype(DType::kInt64);
  return fold({combiner}, {value.astype(widen(value.dtype()))}, axes)[0].astype(value.dtype());
}

}  // namespace

Exprs fold(const Folding& folding, const Exprs& values, const Axes& axes) {
  if (axes.empty()) return values;
  for (const Axis& axis : axes) {
    if (!variable_of(axis).reduces ||
        std::ranges::count_if(axes, [&](const Axis& each) { return each.is(axis); }) > 1) {
      throw ValueError(fmt::format(
          "a reduction cannot run over \"{}\". Its axes come from reduce_axis, each once.",
          axis.name()));
    }
  }
  Node node{.term = {Code::kReduce},
            .reduction = std::make_shared<const Reduction>(Reduction{folding, values, axes})};
  // A reduction may become a tensor, which is then loaded.
  for (const Expr& value : values) node.depth = std::max(node.depth, Access::node(value).depth + 2);
  Exprs parts;
  for (const Expr& value : values) {
    node.term.type = value.dtype();
    node.term.component = static_cast<uint8_t>(parts.size());
    parts.push_back(Access::make(node));
  }
  return parts;
}

Exprs combine(const Folding& folding, const Exprs& a, const Exprs& b) {
  Exprs both = a;
  if (const Reducer* reducer = folding.reducer) {
    both.insert(both.end(), b.begin(), b.end());
    return Expander(reducer->terms, {}, [&](int64_t k) { return both[k]; })(reducer->results);
  }
  for (size_t k = 0; k < a.size(); ++k) both[k] = operate(code_of(folding.combiner), {a[k], b[k]});
  return both;
}

Exprs identities_of(const Folding& folding, const Exprs& values) {
  Exprs identities;
  for (const Expr& value : values) {
    identities.push_back(constant(folding.reducer != nullptr
                                      ? folding.reducer->identities[identities.size()]
                                      : identity_of(folding.combiner, value.dtype())));
  }
  return identities;
}

Exprs fold_from(const Combine& combine, const std::optional<Exprs>& identities, Exprs values,
                const Axes& axes) {
  values = cast_like(values, values, "");
  const Exprs first = cast_like(identities.value_or(Exprs(values.size(), 0)), values, "identity");
  const Reducer* reducer = trace(combine, first);
  CombinerTrial trial(reducer);
  trial.check_order();
  const auto is_empty = [](const Axis& axis) { return variable_of(axis).range.size() == 0; };
  if (std::ranges::any_of(axes, is_empty)) {
    if (!identities) throw ValueError("it has no identity, so it cannot reduce an empty axis");
    return first;
  }
  const Folding folding = folding_of(reducer);
  // An identity that is idempotent may come in any number of times.
  const bool starts = folding.reducer == nullptr || (identities && trial.identity_is_idempotent());
  const Exprs total = starts ? fold(folding, values, axes) : fold_flagged(folding, values, axes);
  const auto same = [](const Expr& a, const Expr& b) {
    return Access::node(a).term == Access::node(b).term;
  };
  const bool is_own =
      folding.reducer == nullptr && std::ranges::equal(first, identities_of(folding, values), same);
  return !identities || is_own ? total : te::combine(folding, first, total);
}

Folding widened(const Folding& folding) {
  if (folding.reducer == nullptr) return folding;
  Reducer wide = *folding.reducer;
  for (std::vector<Term>* terms : {&wide.terms, &wide.identities}) {
    for (Term& term : *terms) term.type = is_float(term.type) ? DType::kFloat64 : term.type;
  }
  return {Combiner::kCustom, intern(wide)};
}

}  // namespace internal::te

namespace te {

using internal::Combiner;
using internal::te::fold_one;

Expr reduce_sum(const Expr& value, const Axes& axes) {
  return fold_one(Combiner::kSum, value, axes);
}
Expr reduce_max(const Expr& value, const Axes& axes) {
  return fold_one(Combiner::kMax, value, axes);
}
Expr reduce_min(const Expr& value, const Axes& axes) {
  return fold_one(Combiner::kMin, value, axes);
}

Exprs reduce(const Combine& combine, const Exprs& identities, const Exprs& values,
             const Axes& axes) {
  namespace te = internal::te;
  const internal::Reducer* reducer =
      te::trace(combine, te::cast_like(identities, values, "identity"));
  te::CombinerTrial trial(reducer);
  trial.check_order();
  if (!trial.identity_is_neutral())
    throw ValueError(
        "the reduction's identity is none: combining a value with it changes that value");
  Exprs parts = te::fold(te::folding_of(reducer), te::cast_like(values, values, ""), axes);
  for (size_t k = 0; k < parts.size(); ++k) parts[k] = parts[k].astype(values[k].dtype());
  return parts;
}

}  // namespace te
}  // namespace shardwright
