#include "core/expr/te/expr.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/array.h"
#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/expr/scalar.h"
#include "core/expr/te/nodes.h"

namespace shardwright {
namespace internal::te {
namespace {

bool is_constant(const Expr& x) { return Access::node(x).term.code == Code::kConstant; }

Scalar scalar_of(const Expr& x) {
  return {Access::node(x).term.real, Access::node(x).term.integer};
}

Attr number_of(const Expr& x) {
  const Term& term = Access::node(x).term;
  if (is_float(term.type)) return term.real;
  if (term.type == DType::kUInt64) return static_cast<uint64_t>(term.integer);
  return term.type == DType::kBool ? Attr(term.integer != 0) : Attr(term.integer);
}

DType common_type(const Expr& a, const Expr& b) {
  const bool first_is_number = Access::node(a).is_number;
  if (first_is_number == Access::node(b).is_number) return promote(a.dtype(), b.dtype());
  const DType other = (first_is_number ? b : a).dtype();
  return promote(constant_type(number_of(first_is_number ? a : b), other), other);
}

// The type in which an operation computes, on arguments that meet in `type`.
DType working_type(Code code, DType type) {
  const bool is_bitwise = code == Code::kBitNot || (code >= Code::kXor && code <= Code::kOr);
  if (is_bitwise && is_float(type))
    throw TypeError(
        fmt::format("{} takes bools or integers, not {}", describe(code), to_string(type)));
  if (code == Code::kNot) return DType::kBool;
  if ((code >= Code::kExp && code <= Code::kExpm1) || code == Code::kDiv || code == Code::kAtan2)
    return as_float(type);
  const bool counts =
      code == Code::kNeg || code == Code::kAbs || (code >= Code::kAdd && code <= Code::kPow);
  return counts && type == DType::kBool ? DType::kInt64 : type;
}

// The node, or its value if its arguments are constants.
Expr folded(Term term, const Exprs& args, bool is_number) {
  if (!std::ranges::all_of(args, is_constant)) return Access::make({std::move(term), args});
  std::array<Scalar, 3> values;
  std::ranges::transform(args, values.begin(), scalar_of);
  const DType type = term.type;
  if (term.code != Code::kCast) term.type = widen(type);
  const Scalar value = evaluate_operation(term, widen(args[0].dtype()), values);
  return Access::make({.term = {.type = type, .integer = value.integer, .real = value.real},
                       .is_number = is_number});
}

Expr truth(const Expr& x) { return x.astype(DType::kBool); }

Expr logistic(const Expr& x) {
  const Expr small = operate(Code::kExp, {if_then_else(x < 0, x, -x)});
  return if_then_else(x < 0, small, 1) / (1 + small);
}

struct MathFunction {
  size_t arity = 1;
  std::function<Expr(const Exprs&)> make;
};

std::map<std::string, MathFunction, std::less<>> list_functions() {
  using X = const Exprs&;
  std::map<std::string, MathFunction, std::less<>> all = {
      {"greater", {2, [](X x) { return x[1] < x[0]; }}},
      {"greater_equal", {2, [](X x) { return x[1] <= x[0]; }}},
      {"not_equal", {2, [](X x) { return !(x[0] == x[1]); }}},
      {"logical_and", {2, [](X x) { return truth(x[0]) & truth(x[1]); }}},
      {"logical_or", {2, [](X x) { return truth(x[0]) | truth(x[1]); }}},
      {"rsqrt", {1, [](X x) { return 1 / operate(Code::kSqrt, x); }}},
      {"sigmoid", {1, [](X x) { return logistic(x[0].astype(as_float(x[0].dtype()))); }}},
      {"isnan", {1, [](X x) { return x[0] != x[0]; }}},  // NOLINT(misc-redundant-expression)
  };
  std::map<std::string, Code> codes = {
      {"negative", Code::kNeg},       {"logical_not", Code::kNot},
      {"invert", Code::kBitNot},      {"add", Code::kAdd},
      {"subtract", Code::kSub},       {"multiply", Code::kMul},
      {"divide", Code::kDiv},         {"floor_divide", Code::kFloorDiv},
      {"remainder", Code::kFloorMod}, {"pow", Code::kPow},
      {"atan2", Code::kAtan2},        {"maximum", Code::kMax},
      {"minimum", Code::kMin},        {"less", Code::kLess},
      {"equal", Code::kEqual},        {"less_equal", Code::kLessEqual},
      {"bitwise_and", Code::kAnd},    {"bitwise_or", Code::kOr},
      {"bitwise_xor", Code::kXor}};
  for (auto code = static_cast<int>(Code::kAbs); code <= static_cast<int>(Code::kTrunc); ++code)
    codes[describe(static_cast<Code>(code))] = static_cast<Code>(code);
  for (const auto& [name, code] : codes)
    all[name] = {arity_of(code), [code = code](X x) { return operate(code, x); }};
  return all;
}

// A small whole power is a product, which is much faster.
std::optional<Expr> as_product(const Expr& base, const Expr& power) {
  if (!is_constant(power)) return std::nullopt;
  const double times = real_of(number_of(power));
  if (times == 1) return base;
  if (times == 2) return base * base;
  return times == 3 ? std::optional(base * base * base) : std::nullopt;
}

}  // namespace

Expr Access::make(Node node) {
  for (const Expr& arg : node.args) node.depth = std::max(node.depth, arg.node_->depth + 1);
  if (node.depth > shardwright::te::kMaxDepth) {
    throw ValueError(fmt::format("the expression is nested past the limit of {} operations",
                                 shardwright::te::kMaxDepth));
  }
  return Expr(std::make_shared<const Node>(std::move(node)));
}

Axis Access::axis(std::string name, Range range, bool reduces) {
  if (range.begin < -kMaxElements || range.end > kMaxElements || range.end < range.begin) {
    throw ValueError(
        fmt::format("the axis \"{}\" cannot run from {} to {}", name, range.begin, range.end));
  }
  auto variable = std::make_shared<Variable>();
  variable->name = std::move(name);
  variable->range = range;
  variable->reduces = reduces;
  variable->inferred = range.size();
  return Axis(make({.term = {.code = Code::kIndex}, .variable = std::move(variable)}));
}

Expr constant(const Term& term) {
  return Access::make({{.type = term.type,
                        .integer = is_float(term.type) ? 0 : wrapped(term.integer, term.type),
                        .real = term.real}});
}

Expr operate(Code code, Exprs args) {
  const bool is_number =
      std::ranges::all_of(args, [](const Expr& x) { return Access::node(x).is_number; });
  const size_t first = code == Code::kSelect ? 1 : 0;
  const DType met = args.size() == 1 ? args[0].dtype() : common_type(args[first], args.back());
  if (code >= Code::kFloor && code <= Code::kTrunc && !is_float(met)) return args[0];
  if (code == Code::kBitNot && met == DType::kBool) code = Code::kNot;
  const DType type = working_type(code, met);
  for (size_t k = 0; k < args.size(); ++k)
    args[k] = args[k].astype(k < first ? DType::kBool : type);
  if (code == Code::kSelect && is_constant(args[0]))
    return args[scalar_of(args[0]).integer != 0 ? 1 : 2];
  if (code == Code::kPow && !is_number) {
    if (std::optional<Expr> product = as_product(args[0], args[1])) return *product;
  }
  const bool compares = code >= Code::kLess && code <= Code::kEqual;
  return folded({.code = code, .type = compares ? DType::kBool : type}, args, is_number);
}

}  // namespace internal::te

namespace te {

using internal::Code;
using internal::te::Access;

Expr Expr::of_number(const Attr& number) {
  internal::Term term;
  if (const auto* real = std::get_if<double>(&number)) {
    term = {.type = DType::kFloat32, .real = *real};
  } else if (const auto* flag = std::get_if<bool>(&number)) {
    term = {.type = DType::kBool, .integer = *flag ? 1 : 0};
  } else if (const auto* large = std::get_if<uint64_t>(&number)) {
    term.integer = static_cast<int64_t>(*large);
    if (term.integer < 0) term.type = DType::kUInt64;
  } else {
    term.integer = std::get<int64_t>(number);
  }
  return Access::make({.term = term, .is_number = true});
}

DType Expr::dtype() const { return node_->term.type; }

Expr Expr::astype(DType dtype) const {
  if (dtype == this->dtype() && !node_->is_number) return *this;
  // A number has all the digits that it was written with.
  const Expr exact =
      node_->is_number && is_float(this->dtype())
          ? internal::te::constant({.type = DType::kFloat64, .real = node_->term.real})
          : *this;
  return internal::te::folded({.code = Code::kCast, .type = dtype}, {exact}, false);
}

const std::string& Axis::name() const { return internal::te::variable_of(*this).name; }
Range Axis::range() const { return {0, internal::te::variable_of(*this).inferred}; }
bool Axis::is(const Axis& other) const { return &Access::node(*this) == &Access::node(other); }

Axis reduce_axis(int64_t extent, std::string name) {
  return reduce_axis({0, extent}, std::move(name));
}
Axis reduce_axis(Range range, std::string name) {
  return Access::axis(std::move(name), range, true);
}

Expr call(std::string_view function, const Exprs& args) {
  static const auto kFunctions = internal::te::list_functions();
  const auto found = kFunctions.find(function);
  if (found == kFunctions.end())
    throw ValueError(fmt::format("there is no function \"{}\"", function));
  if (args.size() != found->second.arity) {
    throw TypeError(
        fmt::format("{} takes {} argument(s), not {}", function, found->second.arity, args.size()));
  }
  return found->second.make(args);
}

Expr if_then_else(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return internal::te::operate(Code::kSelect, {condition, if_true, if_false});
}

Expr all(const Exprs& conditions) {
  Expr result = conditions.empty() ? true : conditions[0].astype(DType::kBool);
  for (size_t k = 1; k < conditions.size(); ++k) result = result && conditions[k];
  return result;
}

Expr any(const Exprs& conditions) {
  Expr result = conditions.empty() ? false : conditions[0].astype(DType::kBool);
  for (size_t k = 1; k < conditions.size(); ++k) result = result || conditions[k];
  return result;
}

}  // namespace te
}  // namespace shardwright
