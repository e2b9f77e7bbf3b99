#include "core/passes/attention/formulas.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>

#include "core/base/element.h"
#include "core/base/promotion.h"

namespace shardwright::internal::masks {
namespace {

constexpr int kMostCases = 16;
// Affine numbers stay within this, so that the product of two cannot overflow.
constexpr int64_t kLargestAffine = (int64_t{1} << 31) - 1;

bool compares(Code code) {
  return code == Code::kLess || code == Code::kLessEqual || code == Code::kEqual;
}

Scalar evaluated(Code code, DType type, DType argument_type, const std::array<Scalar, 3>& args) {
  Scalar result = evaluate_operation({.code = code, .type = type}, argument_type, args);
  // Floats are held in float64, where the sum of two masks would not overflow as it does for them.
  if (type == DType::kFloat32 && std::isinf(static_cast<float>(result.real)))
    result.real = static_cast<float>(result.real);
  return result;
}

}  // namespace

int Formulas::intern(Formula formula) {
  const Key key = {formula.code,           formula.type,
                   formula.args,           std::bit_cast<uint64_t>(formula.number.real),
                   formula.number.integer, formula.affine,
                   formula.value};
  const auto [entry, is_new] = numbers_.try_emplace(key, static_cast<int>(formulas_.size()));
  if (!is_new) return entry->second;
  if (formula.args[0] >= 0) formula.by_distance = true;
  for (const int arg : formula.args) {
    if (arg < 0) continue;
    const Formula& part = formulas_[arg];
    formula.loops |= part.loops;
    formula.by_distance &= part.by_distance;
    formula.is_trained |= part.is_trained && is_float(formula.type);
    formula.value = std::max(formula.value, part.value);
  }
  if (formula.code == Code::kSelect && formula.type != DType::kBool) {
    const int first = formulas_[formula.args[1]].cases;
    const int second = formulas_[formula.args[2]].cases;
    if (first > 0 && second > 0 && first + second <= kMostCases) formula.cases = first + second;
  }
  formulas_.push_back(formula);
  return entry->second;
}

int Formulas::constant(Scalar number, DType type) {
  // Adding 0 makes the two zeros one, since a mask that is multiplied by a flag has both.
  return intern({.type = type,
                 .number = is_float(type) ? of_real(number.real + 0.0) : of_integer(number.integer),
                 .by_distance = true,
                 .cases = 1});
}

int Formulas::number(double value, DType type) {
  return constant(is_float(type) ? of_real(value) : of_integer(static_cast<int64_t>(value)), type);
}

bool Formulas::holds_exactly(const Affine& affine, DType type) const {
  const auto is_small = [](int64_t number) { return std::abs(number) <= kLargestAffine; };
  if (type == DType::kBool || is_half(type) || !is_small(affine.offset) ||
      !std::ranges::all_of(affine.steps, is_small))
    return false;
  const int64_t lowest = affine.lowest(extents_);
  const int64_t highest = affine.highest(extents_);
  if (!is_small(lowest) || !is_small(highest)) return false;
  if (is_float(type)) return type == DType::kFloat64 || std::max(-lowest, highest) <= 1 << 24;
  return lowest >= lowest_of(type) && std::cmp_less_equal(highest, highest_of(type));
}

int Formulas::index(const Affine& affine, DType type) {
  if (type != DType::kInt64 && !holds_exactly(affine, type))
    return intern({.code = Code::kCast, .type = type, .args = {index(affine), -1, -1}});
  if (affine.loops() == 0) return number(static_cast<double>(affine.offset), type);
  const LoopSet diagonal = set_of({kQuery, kKey});
  return intern(
      {.code = Code::kIndex,
       .type = type,
       .affine = affine,
       .loops = affine.loops(),
       .by_distance = affine.loops() == diagonal && affine.steps[kQuery] == -affine.steps[kKey]});
}

int Formulas::load(const Strided& view, DType type, bool is_trained, const Array* diagonals) {
  return intern({.code = Code::kLoad,
                 .type = type,
                 .affine = view.at,
                 .value = view.value,
                 .diagonals = diagonals,
                 .loops = view.at.loops(),
                 .by_distance = diagonals != nullptr,
                 .is_trained = is_trained});
}

bool Formulas::can_make(Code code, DType type) {
  using enum Code;
  constexpr std::array kKnown = {kCast,  kNeg,      kAbs,      kTanh, kNot,       kAdd, kSub,
                                 kMul,   kMax,      kMin,      kLess, kLessEqual, kXor, kAnd,
                                 kEqual, kFloorDiv, kFloorMod, kOr,   kSelect};
  return code == kDiv ? is_float(type) : std::ranges::count(kKnown, code) > 0;
}

int Formulas::binary(Code code, int a, int b) {
  return make(code, compares(code) ? DType::kBool : formulas_[a].type, {a, b, -1});
}

int Formulas::make(Code code, DType type, std::array<int, 3> args) {
  const auto [a, b, c] = args;
  if (code == Code::kSelect) return select(a, b, c);
  if (code == Code::kCast && formulas_[a].type == type) return a;
  int folded = fold_constants(code, type, args);
  if (folded < 0) folded = fold_logic(code, type, a, b);
  if (folded < 0) folded = fold_affine(code, type, a, b);
  if (folded < 0) folded = fold_neutral(code, a, b);
  if (folded < 0) folded = fold_cases(code, type, args);
  return folded >= 0 ? folded : intern({.code = code, .type = type, .args = args});
}

int Formulas::fold_constants(Code code, DType type, const std::array<int, 3>& args) {
  std::array<Scalar, 3> numbers;
  for (size_t i = 0; i < args.size() && args[i] >= 0; ++i) {
    if (formulas_[args[i]].code != Code::kConstant) return -1;
    numbers[i] = formulas_[args[i]].number;
  }
  return constant(evaluated(code, type, formulas_[args[0]].type, numbers), type);
}

int Formulas::fold_logic(Code code, DType type, int a, int b) {
  using enum Code;
  const Formula x = formulas_[a];
  if (code == kCast && type == DType::kBool) return negation(binary(kEqual, a, number(0, x.type)));
  if (x.type != DType::kBool) return -1;
  if (code == kCast) return select(a, number(1, type), number(0, type));
  if (code == kNot) {
    if (x.code == kNot) return x.args[0];
    // With floats, both comparisons fail for a NaN.
    const bool orders = x.code == kLess || x.code == kLessEqual;
    if (!orders || !is_integer(formulas_[x.args[0]].type)) return -1;
    return binary(x.code == kLess ? kLessEqual : kLess, x.args[1], x.args[0]);
  }
  if (code == kMul || code == kMin) return both(a, b);
  if (code == kAdd || code == kMax) return binary(kOr, a, b);
  if (code != kAnd && code != kOr && code != kXor && code != kEqual) return -1;
  if (x.code == kConstant) std::swap(a, b);
  if (a == b && (code == kAnd || code == kOr)) return a;
  if (formulas_[b].code != kConstant) return -1;
  const bool flag = is_truth(b, true);
  if (code == kAnd || code == kOr) return flag == (code == kAnd) ? a : b;
  return flag == (code == kEqual) ? a : negation(a);
}

int Formulas::fold_affine(Code code, DType type, int a, int b) {
  using enum Code;
  const std::optional<Affine> x = as_affine(a);
  const std::optional<Affine> y = b < 0 ? Affine() : as_affine(b);
  if (!x || !y) return -1;
  const Affine difference = x->plus(*y, -1);
  const int64_t lowest = difference.lowest(extents_);
  const int64_t highest = difference.highest(extents_);
  if (compares(code)) {
    if (lowest > 0 || (code == kLess && lowest == 0)) return truth(false);
    if (code == kEqual && highest < 0) return truth(false);
    if (code == kLess ? highest < 0 : highest <= 0 && (code == kLessEqual || lowest == 0))
      return truth(true);
    return intern(
        {.code = code, .type = type, .args = {index(difference), number(0, DType::kInt64), -1}});
  }
  if (code == kMax || code == kMin) {
    if (lowest < 0 && highest > 0) return -1;
    return (lowest >= 0) == (code == kMax) ? a : b;
  }
  std::optional<Affine> result;
  if (code == kCast) result = x;
  if (code == kNeg) result = Affine().plus(*x, -1);
  if (code == kAdd) result = x->plus(*y);
  if (code == kSub) result = difference;
  if (code == kMul && x->loops() == 0) result = Affine().plus(*y, x->offset);
  if (code == kMul && y->loops() == 0) result = Affine().plus(*x, y->offset);
  return result && holds_exactly(*result, type) ? index(*result, type) : -1;
}

int Formulas::fold_neutral(Code code, int a, int b) {
  const bool adds = code == Code::kAdd || code == Code::kSub;
  if (!adds && code != Code::kMul && code != Code::kDiv) return -1;
  const double neutral = adds ? 0 : 1;
  if (as_number(b) == neutral) return a;
  return (code == Code::kAdd || code == Code::kMul) && as_number(a) == neutral ? b : -1;
}

int Formulas::fold_cases(Code code, DType type, const std::array<int, 3>& args) {
  int cases = 1;
  for (const int arg : args) cases *= arg < 0 ? 1 : formulas_[arg].cases;
  if (cases < 2 || cases > kMostCases) return -1;
  const size_t slot = formulas_[args[0]].cases > 1 ? 0 : 1;
  const Formula tree = formulas_[args[slot]];
  const auto branch = [&](int leaf) {
    std::array<int, 3> own = args;
    own[slot] = leaf;
    return make(code, type, own);
  };
  const int if_true = branch(tree.args[1]);
  return select(tree.args[0], if_true, branch(tree.args[2]));
}

int Formulas::select(int condition, int a, int b) {
  const Formula test = formulas_[condition];
  if (test.code == Code::kConstant) return test.number.integer != 0 ? a : b;
  if (test.code == Code::kNot) return select(test.args[0], b, a);
  const auto asks_again = [&](int id) {
    return formulas_[id].code == Code::kSelect && formulas_[id].args[0] == condition;
  };
  if (asks_again(a)) a = formulas_[a].args[1];
  if (asks_again(b)) b = formulas_[b].args[2];
  // Where x equals a constant, x is that constant.
  if (test.code == Code::kEqual && test.args[0] == a && !formulas_[a].is_trained &&
      as_number(test.args[1]))
    a = test.args[1];
  if (a == b) return a;
  const DType type = formulas_[a].type;
  if (type == DType::kBool) {
    if (is_truth(b, false)) return both(condition, a);
    if (is_truth(a, false)) return both(negation(condition), b);
    if (is_truth(a, true)) return binary(Code::kOr, condition, b);
    if (is_truth(b, true)) return binary(Code::kOr, negation(condition), a);
  }
  return intern({.code = Code::kSelect, .type = type, .args = {condition, a, b}});
}

std::optional<double> Formulas::as_number(int id) const {
  const Formula& formula = formulas_[id];
  if (formula.code != Code::kConstant) return std::nullopt;
  if (formula.type == DType::kUInt64)
    return static_cast<double>(static_cast<uint64_t>(formula.number.integer));
  return is_float(formula.type) ? formula.number.real : static_cast<double>(formula.number.integer);
}

std::optional<Affine> Formulas::as_affine(int id) const {
  const Formula& formula = formulas_[id];
  Affine affine = formula.affine;
  if (const std::optional<double> value = as_number(id)) {
    if (!(std::abs(*value) <= kLargestAffine) || *value != std::floor(*value)) return std::nullopt;
    affine.offset = static_cast<int64_t>(*value);
  } else if (formula.code != Code::kIndex) {
    return std::nullopt;
  }
  return holds_exactly(affine, formula.type) ? std::optional(affine) : std::nullopt;
}

std::vector<double> Formulas::case_values(int id) const {
  if (const std::optional<double> value = as_number(id)) return {*value};
  std::vector<double> values = case_values(formulas_[id].args[1]);
  for (const double value : case_values(formulas_[id].args[2])) {
    if (std::ranges::count(values, value) == 0) values.push_back(value);
  }
  return values;
}

std::vector<int> Formulas::parts_of(int id) const {
  std::set<int> found = {id};
  // A formula's parts have lower numbers, so going down visits those that are added on the way.
  for (auto next = found.end(); next != found.begin();) {
    for (const int arg : formulas_[*--next].args) {
      if (arg >= 0) found.insert(arg);
    }
  }
  return {found.begin(), found.end()};
}

bool Formulas::contains(int id, int part) const {
  return id >= part && std::ranges::binary_search(parts_of(id), part);
}

int Formulas::substituted(int id, const std::function<int(int)>& change) {
  std::map<int, int> now;
  for (const int part : parts_of(id)) {
    const Formula formula = formulas_[part];
    std::array<int, 3> args = formula.args;
    for (int& arg : args) arg = arg < 0 ? arg : now.at(arg);
    const int changed = change(part);
    now[part] = changed >= 0           ? changed
                : args == formula.args ? part
                                       : make(formula.code, formula.type, args);
  }
  return now.at(id);
}

std::vector<Scalar> Formulas::along_distances(int id) const {
  const int64_t queries = extents_[kQuery];
  const int64_t count = queries + extents_[kKey] - 1;
  std::map<int, std::vector<Scalar>> values;
  for (const int part : parts_of(id)) {
    const Formula& formula = formulas_[part];
    std::array<const Scalar*, 3> args = {};
    for (size_t i = 0; i < args.size() && formula.args[i] >= 0; ++i)
      args[i] = values.at(formula.args[i]).data();
    const auto at_distance = [&](int64_t i) {
      if (formula.code == Code::kConstant) return formula.number;
      if (args[0] != nullptr) {
        const auto arg = [&](size_t k) { return args[k] == nullptr ? Scalar() : args[k][i]; };
        return evaluated(formula.code, formula.type, formulas_[formula.args[0]].type,
                         {arg(0), arg(1), arg(2)});
      }
      // The first column and the first row meet every diagonal.
      const int64_t distance = i + 1 - queries;
      const int64_t place = formula.affine.offset +
                            std::abs(distance) * formula.affine.steps[distance < 0 ? kQuery : kKey];
      if (formula.code == Code::kIndex)
        return is_float(formula.type) ? of_real(static_cast<double>(place)) : of_integer(place);
      const std::byte* elements = formula.diagonals->bytes().data();
      return is_float(formula.type)
                 ? of_real(load_element<double>(formula.type, elements, place))
                 : of_integer(load_element<int64_t>(formula.type, elements, place));
    };
    std::vector<Scalar>& own = values[part];
    for (int64_t i = 0; i < count; ++i) own.push_back(at_distance(i));
    // A band's edge may depend on how each step rounds, as that of `distance * 0.1 <= 0.9` does.
    if (formula.type != DType::kFloat32) continue;
    for (Scalar& value : own) value.real = static_cast<float>(value.real);
  }
  return values.at(id);
}

}  // namespace shardwright::internal::masks
