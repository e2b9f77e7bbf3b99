#include "core/passes/attention/scores.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/promotion.h"

namespace shardwright::internal::masks {
namespace {

bool read_into(ScoresBuilder& builder, int id, int product, Formulas& formulas) {
  id = without_casts(id, formulas);
  if (id == product) return true;
  const Formula formula = formulas[id];
  const auto has_product = [&](int arg) { return arg >= 0 && formulas.contains(arg, product); };
  if (std::ranges::count_if(formula.args, has_product) != 1) return false;
  const auto slot = std::ranges::find_if(formula.args, has_product) - formula.args.begin();
  if (formula.code == Code::kSelect && slot == 0) return false;
  if (!read_into(builder, formula.args[slot], product, formulas)) return false;
  const int other = formula.code == Code::kSelect ? formula.args[3 - slot] : formula.args[1 - slot];
  switch (formula.code) {
    case Code::kTanh:
      return builder.take_tanh();
    case Code::kMul:
      return builder.multiply(formulas.as_number(other).value_or(0));
    case Code::kDiv:
      return slot == 0 && builder.multiply(1 / formulas.as_number(other).value_or(0));
    case Code::kAdd:
      builder.add(other);
      return true;
    case Code::kSub:
      builder.add(formulas.make(Code::kNeg, formula.type, {other, -1, -1}));
      return slot == 0;
    case Code::kSelect:
      return builder.keep_where(slot == 1 ? formula.args[0] : formulas.negation(formula.args[0]),
                                other);
    default:
      return false;
  }
}

}  // namespace

int without_casts(int id, const Formulas& formulas) {
  while (formulas[id].code == Code::kCast && is_float(formulas[id].type) &&
         is_float(formulas[formulas[id].args[0]].type))
    id = formulas[id].args[0];
  return id;
}

ScoresBuilder::ScoresBuilder(Formulas& formulas, DType type)
    : formulas_(formulas),
      scores_{.type = widen(type), .levels = formulas.number(0, widen(type))},
      huge_(huge_for(type)),
      kept_(formulas.truth(true)) {}

int ScoresBuilder::times(int id, double factor) {
  return formulas_.binary(Code::kMul, id, formulas_.number(factor, scores_.type));
}

bool ScoresBuilder::has_finite_hiding(int tree) const {
  return std::ranges::any_of(formulas_.case_values(tree),
                             [&](double level) { return level <= -huge_ && std::isfinite(level); });
}

bool ScoresBuilder::multiply(double factor) {
  if (!(factor > 0) || std::isinf(factor)) return false;
  outer_ *= factor;
  scores_.levels = times(scores_.levels, factor);
  for (int& bias : scores_.biases) bias = times(bias, factor);
  if (filled_ >= 0) filled_ = times(filled_, factor);
  return true;
}

bool ScoresBuilder::take_tanh() {
  if (inner_ != 0 || filled_ >= 0 || !scores_.biases.empty() ||
      formulas_.as_number(scores_.levels) != 0.0)
    return false;
  inner_ = std::exchange(outer_, 1);
  return true;
}

void ScoresBuilder::add(int term) {
  const Formula formula = formulas_[without_casts(term, formulas_)];
  if (formula.code == Code::kAdd) {
    add(formula.args[0]);
    return add(formula.args[1]);
  }
  // A bias into which a mask was written is the bias and the mask.
  for (const int slot : {1, 2}) {
    if (formula.code != Code::kSelect || formula.cases > 0) break;
    const double fill = formulas_.as_number(formula.args[slot]).value_or(0);
    if (!(std::isinf(fill) && fill < 0)) continue;
    std::array<int, 3> mask = formula.args;
    add(std::exchange(mask[3 - slot], formulas_.number(0, formula.type)));
    return add(formulas_.make(Code::kSelect, formula.type, mask));
  }

  term = typed(term);
  const auto sum_with = [&](int tree) { return formulas_.binary(Code::kAdd, tree, term); };
  if (formulas_[term].cases > 0 && formulas_[sum_with(scores_.levels)].cases > 0 &&
      (filled_ < 0 || formulas_[sum_with(filled_)].cases > 0)) {
    const std::vector<double> levels = formulas_.case_values(term);
    if (std::ranges::any_of(levels, [&](double level) { return level <= -huge_; })) {
      scores_.levels = sum_with(scores_.levels);
      if (filled_ >= 0) filled_ = sum_with(filled_);
      return;
    }
  }
  if (formulas_.as_number(term) == 0.0) return;
  scores_.biases.push_back(term);
  has_bias_over_fill_ |= filled_ >= 0 && has_finite_hiding(filled_);
}

bool ScoresBuilder::keep_where(int condition, int fill) {
  fill = typed(fill);
  filled_ = filled_ < 0 ? fill : formulas_.select(condition, filled_, fill);
  kept_ = formulas_.both(kept_, condition);
  return formulas_[filled_].cases > 0;
}

std::optional<Scores> ScoresBuilder::finish() {
  Scores scores = scores_;
  scores.scale = inner_ == 0 ? outer_ : inner_ * outer_;
  scores.softcap = inner_ == 0 ? 0 : outer_;
  if (filled_ >= 0) {
    const auto hides = [&](double level) { return level <= -huge_; };
    scores.overwrites = has_finite_hiding(filled_);
    // Among the keys of a row that sees nothing, either all or none must pass a gradient.
    if (!std::ranges::all_of(formulas_.case_values(filled_), hides) || has_bias_over_fill_ ||
        (scores.overwrites && has_finite_hiding(scores.levels)))
      return std::nullopt;
    scores.levels = formulas_.select(kept_, scores.levels, filled_);
  }
  const auto is_level = [&](double level) { return level < huge_; };
  if (formulas_[scores.levels].cases == 0 ||
      !std::ranges::all_of(formulas_.case_values(scores.levels), is_level))
    return std::nullopt;
  return scores;
}

std::optional<Scores> read_scores(int scores, int product, Formulas& formulas) {
  ScoresBuilder builder(formulas, formulas[scores].type);
  return read_into(builder, scores, product, formulas) ? builder.finish() : std::nullopt;
}

}  // namespace shardwright::internal::masks
