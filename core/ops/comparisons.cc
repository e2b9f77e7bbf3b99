// Comparisons, and logic on bools and on bits.
#include <cmath>
#include <limits>

#include "core/base/array.h"
#include "core/ops/binary.h"

namespace shardwright::internal {
namespace {

enum class Relation : uint8_t { kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual };

template <Relation kRelation>
Expr compare(Expr x, Expr other) {
  if (kRelation == Relation::kEqual) return binary(Code::kEqual, x, other);
  if (kRelation == Relation::kNotEqual) return unary(Code::kNot, binary(Code::kEqual, x, other));
  const bool strict = kRelation == Relation::kLess || kRelation == Relation::kGreater;
  if (kRelation >= Relation::kGreater) std::swap(x, other);
  return binary(strict ? Code::kLess : Code::kLessEqual, x, other);
}

// It holds every integer and every double.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

Exact exactly(const Attr& number) {
  if (const auto* whole = std::get_if<int64_t>(&number)) return *whole;
  if (const auto* large = std::get_if<uint64_t>(&number)) return *large;
  return real_of(number);
}

// An integer is compared in its own type with the whole number that gives the same answers. If the
// type has no such number, every element gives the same answer, so any will do.
template <Relation kRelation>
Expr compare_with_number(Expr x, DType dtype, const Attr& number) {
  Body& body = *x.body;
  if (is_float(dtype)) {
    return compare<kRelation>(x, body.constant(Array(dtype, {}, {real_of(number)}).get(0), dtype));
  }
  Exact bound = exactly(number);
  if (kRelation == Relation::kLess || kRelation == Relation::kGreaterEqual)
    bound = std::ceil(bound);
  if (kRelation == Relation::kLessEqual || kRelation == Relation::kGreater)
    bound = std::floor(bound);
  if (bound == std::floor(bound) && bound >= lowest_of(dtype) && bound <= highest_of(dtype)) {
    const auto bits = bound < 0 ? static_cast<int64_t>(bound)
                                : static_cast<int64_t>(static_cast<uint64_t>(bound));
    return compare<kRelation>(x, body.integer(bits, dtype));
  }
  const bool answer = kRelation <= Relation::kNotEqual    ? kRelation == Relation::kNotEqual
                      : kRelation <= Relation::kLessEqual ? bound > 0
                                                          : bound < 0;
  return body.integer(answer ? 1 : 0, DType::kBool);
}

template <Relation kRelation>
Binary comparison(const char* name, const char* functions, const char* python,
                  const std::string& sign, const char* mirror) {
  return {.name = name,
          .functions = functions,
          .python = python,
          .doc = "Whether x " + sign + " other.",
          .gives = Gives::kBool,
          .formula = compare<kRelation>,
          .mirror = mirror,
          .arithmetic = kRelation == Relation::kLess      ? Arithmetic::kLess
                        : kRelation == Relation::kGreater ? Arithmetic::kGreater
                                                          : Arithmetic::kNone,
          .with_number = compare_with_number<kRelation>};
}

template <Code kCode>
Expr logical(Expr x, Expr other) {
  return binary(kCode, cast(x, DType::kBool), cast(other, DType::kBool));
}

Expr bits_of(Expr x) {
  if (is_float(x.type())) throw TypeError("it takes bools and integers, not floats");
  return x;
}

template <Code kCode>
Expr bitwise(Expr x, Expr other) {
  return binary(kCode, bits_of(x), other);
}

}  // namespace

void declare_comparisons(OpList& op) {
  using R = Relation;
  declare_binaries(
      op,
      {comparison<R::kEqual>("Equal", "equal eq", "eq", "==", "Equal"),
       comparison<R::kNotEqual>("NotEqual", "not_equal ne", "ne", "!=", "NotEqual"),
       comparison<R::kLess>("Less", "less lt", "lt", "<", "Greater"),
       comparison<R::kLessEqual>("LessEqual", "less_equal le", "le", "<=", "GreaterEqual"),
       comparison<R::kGreater>("Greater", "greater gt", "gt", ">", "Less"),
       comparison<R::kGreaterEqual>("GreaterEqual", "greater_equal ge", "ge", ">=", "LessEqual"),
       {"LogicalAnd", "logical_and", "", "Whether neither is 0.", Gives::kBool, logical<Code::kAnd>,
        "LogicalAnd"},
       {.name = "LogicalOr",
        .functions = "logical_or",
        .doc = "Whether either is not 0.",
        .gives = Gives::kBool,
        .formula = logical<Code::kOr>,
        .mirror = "LogicalOr",
        .arithmetic = Arithmetic::kOr},
       {"LogicalXor", "logical_xor", "", "Whether just one is 0.", Gives::kBool,
        logical<Code::kXor>, "LogicalXor"},
       {"BitwiseAnd", "bitwise_and", "and", "The bits that both have.", Gives::kSame,
        bitwise<Code::kAnd>, "BitwiseAnd"},
       {.name = "BitwiseOr",
        .functions = "bitwise_or",
        .python = "or",
        .doc = "The bits that either has.",
        .formula = bitwise<Code::kOr>,
        .mirror = "BitwiseOr",
        .arithmetic = Arithmetic::kOr},
       {"BitwiseXor", "bitwise_xor", "xor", "The bits that just one has.", Gives::kSame,
        bitwise<Code::kXor>, "BitwiseXor"}});
  declare_unary(
      op, "LogicalNot", "logical_not", Gives::kBool, [](Expr x) { return unary(Code::kNot, x); },
      "Whether x is 0.");
  declare_unary(
      op, "Invert", "bitwise_not invert .__invert__", Gives::kSame,
      [](Expr x) { return unary(Code::kBitNot, bits_of(x)); }, "Flips every bit.");
}

}  // namespace shardwright::internal
