#include "core/expr/body.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/expr/scalar.h"

namespace shardwright::internal {
namespace {

TermList ids_of(const Exprs& exprs) {
  TermList ids;
  ids.reserve(exprs.size());
  for (const Expr& expr : exprs) ids.push_back(expr.id);
  return ids;
}

// One side is a uint64 and the other signed. A negative number is below every uint64, and any other
// is one.
Expr compare_across_signs(Code code, Expr a, Expr b) {
  const bool signed_first = b.type() == DType::kUInt64;
  const Expr sign = signed_first ? a : b;
  const Expr negative = sign < like(sign, 0);
  const Expr as_unsigned = binary(code, cast(a, DType::kUInt64), cast(b, DType::kUInt64));
  return signed_first && code != Code::kEqual
             ? binary(Code::kOr, negative, as_unsigned)
             : binary(Code::kAnd, unary(Code::kNot, negative), as_unsigned);
}

}  // namespace

DType Expr::type() const { return body->compute().terms[id].type; }

Shape broadcast_shape(const std::vector<Shape>& shapes) {
  Shape result;
  for (const Shape& shape : shapes) {
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    for (size_t d = 0; d < shape.size(); ++d) {
      int64_t& size = result[result.size() - shape.size() + d];
      if (size == 1) size = shape[d];
      if (shape[d] == 1 || shape[d] == size) continue;
      std::vector<std::string> names;
      for (const Shape& each : shapes) names.push_back(to_string(each));
      throw ValueError(
          fmt::format("the shapes {} do not broadcast. Counted from the last dimension, sizes must "
                      "be equal or 1, but {} meets {}.",
                      fmt::join(names, " and "), size, shape[d]));
    }
  }
  return result;
}

int64_t checked_axis(int64_t axis, size_t ndim) {
  const auto count = static_cast<int64_t>(ndim);
  if (axis < -count || axis >= count) {
    throw ValueError(fmt::format("axis {} is outside a tensor of {} dimensions", axis, ndim));
  }
  return axis < 0 ? axis + count : axis;
}

Expr Body::add(Term term) {
  compute_.terms.push_back(std::move(term));
  return {this, static_cast<int>(compute_.terms.size()) - 1};
}

Expr Body::index(int64_t extent) {
  if (compute_.extents.size() == kMaxIndices) {
    throw ValueError(fmt::format("an op has at most {} indices", kMaxIndices));
  }
  compute_.extents.push_back(extent);
  return add({.code = Code::kIndex, .integer = std::ssize(compute_.extents) - 1});
}

Exprs Body::indices(const Shape& shape) {
  Exprs result;
  for (int64_t extent : shape) result.push_back(index(extent));
  return result;
}

Expr Body::position(Expr index) {
  return add({.code = Code::kPosition, .integer = compute_.terms[index.id].integer});
}

Expr Body::place(const Exprs& at, const Shape& shape) {
  const Shape strides = dense_strides(shape);
  Expr element = integer(0);
  for (size_t d = 0; d < at.size(); ++d) element = element + position(at[d]) * integer(strides[d]);
  return element;
}

Expr Body::key() { return add({.code = Code::kKey, .integer = static_cast<int64_t>(key_)}); }

Expr Body::constant(double value, DType type) {
  if (is_float(type)) return add({.type = widen(type), .real = value});
  const Term conversion{.code = Code::kCast, .type = type};
  return integer(evaluate_operation(conversion, DType::kFloat64, {of_real(value)}).integer, type);
}

Expr Body::integer(int64_t value, DType type) {
  if (is_float(type)) return constant(static_cast<double>(value), type);
  return add({.type = type, .integer = wrapped(value, type)});
}

Expr Body::number(const Attr& value, DType type) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return integer(*whole, type);
  const auto* large = std::get_if<uint64_t>(&value);
  if (large != nullptr && !is_float(type)) return integer(static_cast<int64_t>(*large), type);
  return constant(real_of(value), type);
}

Expr Body::load(int input, const Exprs& at) {
  const Expr value =
      add({.code = Code::kLoad, .type = dtype(input), .args = ids_of(at), .integer = input});
  return cast(value, widen(dtype(input)));
}

Expr Body::load_broadcast(int input, const Exprs& at) {
  Exprs subscripts(at.end() - std::ssize(shape(input)), at.end());
  for (size_t d = 0; d < subscripts.size(); ++d) {
    if (shape(input)[d] != extent_of(subscripts[d])) subscripts[d] = integer(0);
  }
  return load(input, subscripts);
}

Expr Body::reduce(Combiner combiner, Expr value, const Exprs& over) {
  if (over.empty()) return value;
  int64_t mask = 0;
  for (const Expr& index : over) mask |= int64_t{1} << compute_.terms[index.id].integer;
  return add({.code = Code::kReduce,
              .type = value.type(),
              .args = {value.id},
              .integer = mask,
              .combiner = combiner});
}

void Body::store(const Exprs& at, Expr value, DType type) {
  TensorType& output = outputs_.emplace_back(TensorType{type, {}});
  for (const Expr& subscript : at) output.shape.push_back(extent_of(subscript));
  // Widening and narrowing again changes nothing, and would make a view look like arithmetic.
  const Term& term = compute_.terms[value.id];
  if (term.code == Code::kCast && is_half(type) && compute_.terms[term.args[0]].type == type) {
    value.id = term.args[0];
  }
  compute_.stores.push_back({ids_of(at), cast(value, type).id});
}

int64_t Body::extent_of(Expr subscript) const {
  const Term& term = compute_.terms[subscript.id];
  return term.code == Code::kIndex ? compute_.extents[term.integer] : 1;
}

Expr cast(Expr x, DType type) {
  return x.type() == type ? x : x.body->add({.code = Code::kCast, .type = type, .args = {x.id}});
}

Expr unary(Code code, Expr x) {
  if (code >= Code::kFloor && code <= Code::kTrunc && !is_float(x.type())) return x;
  if (code == Code::kBitNot && x.type() == DType::kBool) code = Code::kNot;
  x = cast(x, code == Code::kNot ? DType::kBool : widen(x.type()));
  return x.body->add({.code = code, .type = x.type(), .args = {x.id}});
}

Expr binary(Code code, Expr a, Expr b) {
  const bool compares = code == Code::kLess || code == Code::kLessEqual || code == Code::kEqual;
  if (compares && !can_promote(a.type(), b.type())) return compare_across_signs(code, a, b);
  const DType type = widen(promote(a.type(), b.type()));
  return a.body->add({.code = code,
                      .type = compares ? DType::kBool : type,
                      .args = {cast(a, type).id, cast(b, type).id}});
}

Expr select(Expr condition, Expr if_true, Expr if_false) {
  const DType type = widen(promote(if_true.type(), if_false.type()));
  return condition.body->add({.code = Code::kSelect,
                              .type = type,
                              .args = {cast(condition, DType::kBool).id, cast(if_true, type).id,
                                       cast(if_false, type).id}});
}

Expr like(Expr other, double value) { return other.body->constant(value, other.type()); }

}  // namespace shardwright::internal
