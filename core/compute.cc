#include "core/compute.h"

#include <fmt/format.h>

#include <array>
#include <limits>

#include "core/promotion.h"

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

}  // namespace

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

Code code_of(Combiner combiner) {
  if (combiner == Combiner::kSum) return Code::kAdd;
  return combiner == Combiner::kMax ? Code::kMax : Code::kMin;
}

std::string describe(Code code) {
  constexpr std::array kNames = {
      "constant",  "index", "position", "key",    "argument", "load",   "cast",       "neg",
      "abs",       "exp",   "log",      "sqrt",   "tanh",     "erf",    "sin",        "cos",
      "tan",       "atan",  "log1p",    "expm1",  "floor",    "ceil",   "round",      "trunc",
      "bit_not",   "not",   "add",      "sub",    "mul",      "div",    "mod",        "floor_div",
      "floor_mod", "pow",   "atan2",    "max",    "min",      "less",   "less_equal", "equal",
      "xor",       "and",   "or",       "select", "uniform",  "normal", "reduce"};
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
