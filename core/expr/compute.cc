#include "core/expr/compute.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <limits>
#include <mutex>

#include "core/base/error.h"
#include "core/base/promotion.h"

namespace shardwright::internal {
namespace {

std::string list_terms(const TermList& terms) {
  return terms.empty() ? "" : fmt::format("t{}", fmt::join(terms, ", t"));
}

std::string describe_term(const Term& term) {
  switch (term.code) {
    case Code::kConstant:
      if (term.type == DType::kUInt64) return fmt::to_string(static_cast<uint64_t>(term.integer));
      return is_float(term.type) ? fmt::to_string(term.real) : fmt::to_string(term.integer);
    case Code::kIndex:
    case Code::kPosition:
    case Code::kKey:
    case Code::kArgument:
      return fmt::format("{} {}", describe(term.code), term.integer);
    case Code::kLoad:
      return fmt::format("in{}[{}]", term.integer, list_terms(term.args));
    case Code::kReduce: {
      std::vector<int> indices;
      for (int i = 0; i < kMaxIndices; ++i) {
        if ((term.integer >> i & 1) != 0) indices.push_back(i);
      }
      return fmt::format("{}({}) over index {}", describe(term.combiner), list_terms(term.args),
                         fmt::join(indices, ", "));
    }
    default:
      return fmt::format("{}({})", describe(term.code), list_terms(term.args));
  }
}

bool is_sound(const Reducer& reducer) {
  const auto& [terms, results, identities] = reducer;
  const int64_t parts = std::ssize(results);
  const auto has_type_of_part = [&](const Term& term, int64_t part) {
    return term.type == reducer.identities[part % parts].type;
  };
  bool sound = parts >= 1 && parts <= kMaxComponents && std::ssize(identities) == parts;
  for (int t = 0; sound && t < std::ssize(terms); ++t) {
    const Term& term = terms[t];
    const bool is_argument = term.code == Code::kArgument && term.integer >= 0 &&
                             term.integer < 2 * parts && has_type_of_part(term, term.integer);
    sound = (is_argument || term.code == Code::kConstant ||
             (term.code >= Code::kCast && term.code <= Code::kSelect)) &&
            term.args.size() == arity_of(term.code) &&
            std::ranges::all_of(term.args, [t](int arg) { return arg >= 0 && arg < t; });
  }
  for (int part = 0; sound && part < parts; ++part) {
    sound = results[part] >= 0 && results[part] < std::ssize(terms) &&
            has_type_of_part(terms[results[part]], part) && !is_half(identities[part].type) &&
            identities[part].code == Code::kConstant && identities[part].args.empty();
  }
  return sound;
}

// Floats are compared by their bits, since a NaN does not equal itself.
bool is_same(Term a, Term b) {
  const bool same_real = std::bit_cast<uint64_t>(a.real) == std::bit_cast<uint64_t>(b.real);
  a.real = b.real = 0;
  return same_real && a == b;
}

}  // namespace

const Reducer* intern(const Reducer& reducer) {
  if (!is_sound(reducer)) throw ValueError("a reduction's combining function is malformed");
  static std::mutex mutex;
  static auto* const kKnown = new std::deque<Reducer>();
  const std::lock_guard lock(mutex);
  const auto found = std::ranges::find_if(*kKnown, [&](const Reducer& known) {
    return known.results == reducer.results &&
           std::ranges::equal(known.terms, reducer.terms, is_same) &&
           std::ranges::equal(known.identities, reducer.identities, is_same);
  });
  return found != kKnown->end() ? &*found : &kKnown->emplace_back(reducer);
}

bool are_siblings(const Term& a, const Term& b) {
  return a.reducer != nullptr && a.reducer == b.reducer && a.integer == b.integer &&
         a.args == b.args;
}

Term sibling_of(Term reduction, size_t component) {
  if (reduction.reducer == nullptr) return reduction;
  reduction.component = static_cast<uint8_t>(component);
  reduction.type = reduction.reducer->identities[component].type;
  return reduction;
}

size_t arity_of(Code code) {
  if (code < Code::kLoad) return 0;
  if (code <= Code::kNot) return 1;
  return code <= Code::kOr || code == Code::kStochasticRound ? 2 : 3;
}

std::vector<uint64_t> free_indices(const Compute& compute) {
  std::vector<uint64_t> masks;
  masks.reserve(compute.terms.size());
  for (const Term& term : compute.terms) {
    uint64_t mask = 0;
    for (int arg : term.args) mask |= masks[arg];
    if (term.code == Code::kIndex || term.code == Code::kPosition) mask = 1ULL << term.integer;
    if (term.code == Code::kReduce) mask &= ~static_cast<uint64_t>(term.integer);
    masks.push_back(mask);
  }
  return masks;
}

Term identity_of(Combiner combiner, DType type) {
  Term term{.code = Code::kConstant, .type = type};
  if (combiner == Combiner::kSum) return term;
  const bool lowest = combiner == Combiner::kMax;
  if (is_float(type)) {
    term.real = (lowest ? -1 : 1) * std::numeric_limits<double>::infinity();
  } else {
    term.integer = lowest ? lowest_of(type) : static_cast<int64_t>(highest_of(type));
  }
  return term;
}

Term identity_of(const Term& reduction) {
  return reduction.reducer != nullptr ? reduction.reducer->identities[reduction.component]
                                      : identity_of(reduction.combiner, reduction.type);
}

Code code_of(Combiner combiner) {
  if (combiner == Combiner::kSum) return Code::kAdd;
  return combiner == Combiner::kMax ? Code::kMax : Code::kMin;
}

std::string describe(Code code) {
  constexpr std::array kNames = {
      "constant", "index",     "position",   "key",    "argument",    "load",
      "cast",     "neg",       "abs",        "exp",    "log",         "sqrt",
      "tanh",     "erf",       "sin",        "cos",    "tan",         "atan",
      "log1p",    "expm1",     "floor",      "ceil",   "round",       "trunc",
      "bit_not",  "not",       "add",        "sub",    "mul",         "div",
      "mod",      "floor_div", "floor_mod",  "pow",    "atan2",       "max",
      "min",      "less",      "less_equal", "equal",  "xor",         "and",
      "or",       "select",    "uniform",    "normal", "random_word", "stochastic_round",
      "reduce"};
  static_assert(kNames.size() == static_cast<size_t>(Code::kReduce) + 1);
  return kNames.at(static_cast<size_t>(code));
}

std::string describe(const Compute& compute) {
  std::string text = fmt::format("indices {}\n", to_string(compute.extents));
  for (size_t t = 0; t < compute.terms.size(); ++t) {
    const Term& term = compute.terms[t];
    text += fmt::format("t{}: {} = {}\n", t, to_string(term.type), describe_term(term));
  }
  for (size_t k = 0; k < compute.stores.size(); ++k) {
    const Store& store = compute.stores[k];
    text += fmt::format("out{}[{}] = t{}\n", k, list_terms(store.at), store.value);
  }
  return text;
}

}  // namespace shardwright::internal
