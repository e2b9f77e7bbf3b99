#include "core/passes/attention/visibility.h"

#include <algorithm>
#include <utility>

#include "core/passes/attention/documents.h"

namespace shardwright::internal::masks {
namespace {

void add_conjuncts(int condition, Formulas& formulas, std::vector<int>& terms) {
  const Formula formula = formulas[condition];
  const bool is_neither = formula.code == Code::kNot && formulas[formula.args[0]].code == Code::kOr;
  if (formula.code == Code::kAnd || is_neither) {
    const std::array<int, 3> args = is_neither ? formulas[formula.args[0]].args : formula.args;
    for (const int arg : {args[0], args[1]})
      add_conjuncts(is_neither ? formulas.negation(arg) : arg, formulas, terms);
  } else if (!formulas.is_truth(condition, true) && std::ranges::count(terms, condition) == 0) {
    terms.push_back(condition);
  }
}

// lowest <= key - query <= highest.
int within_distances(int64_t lowest, int64_t highest, Formulas& formulas) {
  const Extents& extents = formulas.extents();
  const int distance =
      formulas.index(Affine::counter({kKey}, extents).plus(Affine::counter({kQuery}, extents), -1));
  const int from = formulas.binary(Code::kLessEqual, formulas.index({lowest}), distance);
  return formulas.both(from,
                       formulas.binary(Code::kLessEqual, distance, formulas.index({highest})));
}

class TermSorter {
 public:
  explicit TermSorter(Tracer& tracer) : tracer_(tracer), formulas_(tracer.formulas()) {
    found_.lowest = 1 - tracer.extents()[kQuery];
    found_.highest = tracer.extents()[kKey] - 1;
  }

  Visibility run(int condition) {
    std::vector<int> terms = conjuncts_of(condition, formulas_);
    take_documents(terms);
    for (const int term : terms) {
      if (formulas_.is_truth(term, true) || take_band(term)) continue;
      conjoin(found_.whole, term);
      const Formula formula = formulas_[term];
      if (formula.is_within({kBatch, kKey})) {
        conjoin(found_.key_mask, term);
      } else if (formula.is_within({kBatch, kQuery})) {
        conjoin(found_.query_mask, term);
      } else if (!take_starts(formula)) {
        conjoin(found_.dense_mask, term);
      }
    }
    conjoin(found_.whole, within_distances(found_.lowest, found_.highest, formulas_));
    found_.sees_a_key = sees_a_key();
    return found_;
  }

 private:
  void conjoin(int& part, int term) { part = part < 0 ? term : formulas_.both(part, term); }

  bool sees_a_key() const {
    if (std::max({found_.starts, found_.key_mask, found_.query_mask, found_.dense_mask}) >= 0)
      return false;
    if (found_.query_documents >= 0)
      return found_.same_documents && found_.lowest <= 0 && found_.highest >= 0;
    const Extents& extents = tracer_.extents();
    return found_.highest >= 0 && found_.lowest <= extents[kKey] - extents[kQuery];
  }

  // Takes the first term that is `a[batch, query] == b[batch, key]`.
  void take_documents(std::vector<int>& terms) {
    for (int& term : terms) {
      const Formula test = formulas_[term];
      if (test.code != Code::kEqual || test.is_within({kBatch, kKey}) ||
          test.is_within({kBatch, kQuery}) || !is_integer(formulas_[test.args[0]].type))
        continue;
      auto [of_query, of_key, none] = test.args;
      if (!formulas_[of_query].is_within({kBatch, kQuery})) std::swap(of_query, of_key);
      if (!formulas_[of_query].is_within({kBatch, kQuery}) ||
          !formulas_[of_key].is_within({kBatch, kKey}))
        continue;
      found_.query_documents = of_query;
      found_.key_documents = of_key;
      conjoin(found_.whole, std::exchange(term, formulas_.truth(true)));
      const DocumentFacts facts = facts_of_documents(of_query, of_key, tracer_);
      found_.same_documents = facts.are_same;
      for (int& other : terms) other = within_a_document(other, facts, formulas_);
      return;
    }
  }

  // Narrows the band to the diagonals on which a term holds, and says whether that is all of it.
  bool take_band(int term) {
    if (!formulas_[term].by_distance) return false;
    const std::vector<Scalar> seen = formulas_.along_distances(term);
    const auto holds = [&](int64_t distance) {
      return seen[distance + tracer_.extents()[kQuery] - 1].integer != 0;
    };
    int64_t lowest = found_.lowest;
    int64_t highest = found_.highest;
    while (lowest <= highest && !holds(lowest)) ++lowest;
    while (lowest <= highest && !holds(highest)) --highest;
    if (lowest > highest) return false;
    found_.lowest = lowest;
    found_.highest = highest;
    while (lowest <= highest && holds(lowest)) ++lowest;
    return lowest > highest;
  }

  // Takes `first[batch, query] <= key + shift`, or the same with `<`.
  bool take_starts(const Formula& test) {
    if (test.code != Code::kLess && test.code != Code::kLessEqual) return false;
    const Formula first = formulas_[test.args[0]];
    const std::optional<Affine> key = formulas_.as_affine(test.args[1]);
    if (!is_integer(first.type) || first.type == DType::kUInt64 ||
        !first.is_within({kBatch, kQuery}) || !key || key->loops() != set_of({kKey}) ||
        key->steps[kKey] != 1)
      return false;
    const int64_t shift = key->offset - (test.code == Code::kLess ? 1 : 0);
    int starts = formulas_.cast(test.args[0], DType::kInt64);
    // It is clamped first, so that the subtraction cannot wrap.
    starts = formulas_.binary(Code::kMax, starts, formulas_.index({shift}));
    starts =
        formulas_.binary(Code::kMin, starts, formulas_.index({shift + tracer_.extents()[kKey]}));
    starts = formulas_.binary(Code::kSub, starts, formulas_.index({shift}));
    found_.starts =
        found_.starts < 0 ? starts : formulas_.binary(Code::kMax, found_.starts, starts);
    return true;
  }

  Tracer& tracer_;
  Formulas& formulas_;
  Visibility found_;
};

}  // namespace

std::vector<int> conjuncts_of(int condition, Formulas& formulas) {
  std::vector<int> terms;
  add_conjuncts(condition, formulas, terms);
  for (size_t i = 0; i < terms.size(); ++i) {
    std::map<int, int> known;
    for (size_t other = 0; other < terms.size(); ++other) {
      if (other == i || formulas.as_number(terms[other])) continue;
      known[terms[other]] = formulas.truth(true);
      known[formulas.negation(terms[other])] = formulas.truth(false);
    }
    terms[i] = formulas.substituted(
        terms[i], [&](int part) { return known.contains(part) ? known.at(part) : -1; });
  }
  std::vector<int> simplified;
  for (const int term : terms) add_conjuncts(term, formulas, simplified);
  return simplified;
}

Visibility visibility_of(int condition, Tracer& tracer) {
  return TermSorter(tracer).run(condition);
}

int band_condition(const AttentionSpec& spec, Formulas& formulas) {
  // Any distance beyond these is as good as they are.
  const int64_t before = -formulas.extents()[kQuery];
  const int64_t after = formulas.extents()[kKey];
  const int64_t right = spec.causal ? 0 : spec.window_right;
  const int64_t lowest = spec.window_left < 0 ? before : spec.diagonal(0) - spec.window_left;
  const int64_t highest = right < 0 ? after : spec.diagonal(0) + right;
  return within_distances(std::clamp(lowest, before, after), std::clamp(highest, before, after),
                          formulas);
}

void set_band(const Visibility& visibility, const Extents& extents, AttentionSpec& spec) {
  const int64_t lowest = visibility.lowest;
  const int64_t highest = visibility.highest;
  const bool ends_left = lowest > 1 - extents[kQuery];
  const bool ends_right = highest < extents[kKey] - 1;
  // A band around the main diagonal is a window to both sides. Any other that ends on the right is
  // causal, with the queries shifted.
  spec.causal = ends_right && !(ends_left && lowest < 0 && highest > 0);
  const int64_t diagonal = spec.causal ? highest : std::max<int64_t>(lowest, 0);
  spec.window_left = ends_left ? diagonal - lowest : AttentionSpec::kNoWindow;
  spec.window_right = ends_right && !spec.causal ? highest : AttentionSpec::kNoWindow;
  spec.query_offset = std::max<int64_t>(diagonal, 0);
  spec.key_offset = std::max<int64_t>(-diagonal, 0);
}

}  // namespace shardwright::internal::masks
