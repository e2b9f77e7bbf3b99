// Converts expressions to terms, and back.
#include <algorithm>
#include <bit>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

int Flattener::term_of(const Expr& expr) {
  const Node& node = Access::node(expr);
  if (const auto found = seen_.find(&node); found != seen_.end()) return found->second.second;
  Term term = node.term;
  int number = 0;
  if (term.code == Code::kIndex || term.code == Code::kLoad || term.code == Code::kReduce) {
    number = leaf_(expr, *this);
  } else if (term.code == Code::kCast) {
    number = cast(term_of(node.args[0]), term.type);
  } else {
    for (const Expr& arg : node.args) term.args.push_back(term_of(arg));
    term.type = widen(term.type);
    number = add(term);
  }
  number = cast(number, widen(expr.dtype()));
  seen_.try_emplace(&node, expr, number);
  return number;
}

int Flattener::add(const Term& term) {
  const auto [place, is_new] = numbers_.try_emplace(
      {term.code, term.type, term.args, term.integer, std::bit_cast<uint64_t>(term.real)},
      terms_.size());
  if (is_new) terms_.push_back(term);
  return place->second;
}

int Flattener::cast(int term, DType type) {
  return terms_[term].type == type ? term : add({Code::kCast, type, {term}});
}

Expr Expander::operator()(int term) {
  if (const auto found = made_.find(term); found != made_.end()) return found->second;
  if (term < 0 || term >= std::ssize(terms_) || ++depth_ > 2 * shardwright::te::kMaxDepth)
    throw ValueError("an expression is malformed");
  const Expr expr = expand(term);
  --depth_;
  return made_.try_emplace(term, expr).first->second;
}

Exprs Expander::operator()(const TermList& terms) {
  Exprs exprs;
  for (const int term : terms) exprs.push_back((*this)(term));
  return exprs;
}

Expr Expander::expand(int term) {
  Term made = terms_[term];
  Code& code = made.code;
  const bool fits = code == Code::kLoad
                        ? made.integer >= 0 && made.integer < std::ssize(inputs_)
                        : code <= Code::kSelect && made.args.size() == arity_of(code);
  if (!fits || std::ranges::any_of(made.args, [&](int arg) { return arg >= term; }))
    throw ValueError("an expression is malformed");
  if (wide_ && is_float(made.type)) made.type = DType::kFloat64;
  if (code == Code::kConstant) return constant(made);
  if (code < Code::kLoad) return leaf_(made.integer);
  const Exprs args = (*this)(made.args);
  if (code == Code::kLoad) return load(inputs_[made.integer], args);
  if (code == Code::kCast) return args[0].astype(made.type);
  if (code == Code::kDiv && !is_float(made.type)) code = Code::kFloorDiv;
  return operate(code == Code::kMod ? Code::kFloorMod : code, args);
}

Exprs values_at(const Operation& op, const Exprs& indices) {
  return Expander(op.terms, op.inputs, [&](int64_t index) { return indices[index]; })(op.results);
}

}  // namespace shardwright::internal::te
