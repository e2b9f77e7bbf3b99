#include "core/passes/attention/documents.h"

#include <algorithm>
#include <utility>

#include "core/op/attributes.h"

namespace shardwright::internal::masks {
namespace {

// A formula of the query, as the same formula of the key.
int of_the_key(int id, Formulas& formulas) {
  return formulas.substituted(id, [&](int part) {
    Formula leaf = formulas[part];
    if (leaf.code != Code::kIndex && leaf.code != Code::kLoad) return -1;
    std::swap(leaf.affine.steps[kQuery], leaf.affine.steps[kKey]);
    return leaf.code == Code::kIndex
               ? formulas.index(leaf.affine, leaf.type)
               : formulas.load({leaf.value, leaf.affine}, leaf.type, leaf.is_trained);
  });
}

// If a load is of a running sum along the queries: what is added from each query to the next.
std::optional<Strided> increments_of(const Formula& load, Tracer& tracer) {
  if (load.code != Code::kLoad || !is_integer(load.type)) return std::nullopt;
  const Node& sum = tracer.graph().producer(load.value);
  if (!sum.op->is(Arithmetic::kRunningSum) || attr<bool>(sum.attrs, "exclusive") ||
      attr<bool>(sum.attrs, "reverse"))
    return std::nullopt;
  const Shape shape = tracer.graph().shape(load.value);
  const int64_t stride = dense_strides(shape)[axis_of(sum.attrs, shape.size())];
  const auto subscripts = subscripts_of(load.affine, shape, tracer.extents());
  if (!subscripts || load.affine.steps[kQuery] != stride ||
      (*subscripts)[axis_of(sum.attrs, shape.size())].steps[kQuery] != 1)
    return std::nullopt;
  Strided next{sum.inputs[0], load.affine};
  next.at.offset += stride;
  if (tracer.extents()[kQuery] == 2) next.at.steps[kQuery] = 0;
  return next;
}

// If a condition is `x[query + 1] - x[query] == 1`: x.
std::optional<Strided> counted_by(int condition, const Formulas& formulas) {
  const Formula test = formulas[condition];
  if (test.code != Code::kEqual || formulas.as_number(test.args[1]) != 1.0) return std::nullopt;
  const Formula difference = formulas[test.args[0]];
  if (difference.code != Code::kSub ||
      (difference.type != DType::kInt64 && difference.type != DType::kInt32))
    return std::nullopt;
  const Formula next = formulas[difference.args[0]];
  Formula own = formulas[difference.args[1]];
  const int64_t stride = next.affine.offset - own.affine.offset;
  if (next.code != Code::kLoad || own.code != Code::kLoad || next.value != own.value ||
      next.affine.steps != own.affine.steps ||
      (formulas.extents()[kQuery] > 1 && own.affine.steps[kQuery] != stride))
    return std::nullopt;
  own.affine.steps[kQuery] = stride;
  return Strided{own.value, own.affine};
}

// Whether adding one number to all the positions leaves a condition as it is. Each part is given
// the multiple of that number by which it would grow.
bool ignores_shifts(int condition, const DocumentFacts& facts, const Formulas& formulas) {
  std::map<int, int64_t> growth = {{-1, 0}};
  for (const int part : formulas.parts_of(condition)) {
    const Formula formula = formulas[part];
    const int64_t a = growth.at(formula.args[0]);
    const int64_t b = growth.at(formula.args[1]);
    int64_t& own = growth[part];
    if (part == facts.query_positions || part == facts.key_positions) {
      own = 1;
    } else if (formula.code == Code::kAdd || formula.code == Code::kSub) {
      own = formula.code == Code::kAdd ? a + b : a - b;
    } else if (formula.code == Code::kCast && formula.type == DType::kInt64) {
      own = a;
    } else if (formula.code == Code::kLess || formula.code == Code::kLessEqual ||
               formula.code == Code::kEqual) {
      if (a != b) return false;
    } else if (a != 0 || b != 0 || growth.at(formula.args[2]) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

DocumentFacts facts_of_documents(int of_query, int of_key, Tracer& tracer) {
  Formulas& formulas = tracer.formulas();
  Extents extents = tracer.extents();
  DocumentFacts facts;
  facts.are_same = extents[kQuery] == extents[kKey] && of_the_key(of_query, formulas) == of_key;
  if (!facts.are_same) return facts;
  const Formula documents = formulas[of_query];
  const std::optional<Strided> increments = increments_of(documents, tracer);
  if (!increments) return facts;
  --extents[kQuery];
  Tracer pairs(tracer.graph(), extents);
  Formulas& of_pairs = pairs.formulas();
  int increment = pairs.trace(*increments);
  if (increment < 0) return facts;
  increment = of_pairs.cast(increment, documents.type);
  const auto is_flag = [](double value) { return value == 0 || value == 1; };
  // A sum of flags never comes back to an earlier value, so each document is one run of tokens.
  if (of_pairs[increment].cases == 0 ||
      !std::ranges::all_of(of_pairs.case_values(increment), is_flag))
    return facts;

  const int goes_on = of_pairs.binary(Code::kEqual, increment, of_pairs.number(0, documents.type));
  const std::optional<Strided> positions = counted_by(goes_on, of_pairs);
  facts.query_positions = positions ? tracer.trace(*positions) : -1;
  if (facts.query_positions >= 0) facts.key_positions = of_the_key(facts.query_positions, formulas);
  return facts;
}

int within_a_document(int condition, const DocumentFacts& facts, Formulas& formulas) {
  if (facts.query_positions < 0 || !ignores_shifts(condition, facts, formulas)) return condition;
  return formulas.substituted(condition, [&](int part) {
    if (part != facts.query_positions && part != facts.key_positions) return -1;
    const Loop loop = part == facts.query_positions ? kQuery : kKey;
    return formulas.index(Affine::counter({loop}, formulas.extents()), formulas[part].type);
  });
}

}  // namespace shardwright::internal::masks
