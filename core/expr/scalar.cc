#include "core/expr/scalar.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/element.h"
#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/base/random.h"

namespace shardwright::internal {
namespace {

double floor_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's a // b. It is not floor(a / b), which is one too many when the quotient rounds up to a
// whole number.
double floor_quotient(double a, double b) {
  const double rest = std::fmod(a, b);
  const double whole =
      std::nearbyint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  return whole == 0 ? std::copysign(0.0, a / b) : whole;
}

double real_result(Code code, double a, double b) {
  switch (code) {
    case Code::kNeg:
      return -a;
    case Code::kAbs:
      return std::abs(a);
    case Code::kExp:
      return std::exp(a);
    case Code::kLog:
      return std::log(a);
    case Code::kSqrt:
      return std::sqrt(a);
    case Code::kTanh:
      return std::tanh(a);
    case Code::kErf:
      return std::erf(a);
    case Code::kSin:
      return std::sin(a);
    case Code::kCos:
      return std::cos(a);
    case Code::kTan:
      return std::tan(a);
    case Code::kAtan:
      return std::atan(a);
    case Code::kLog1p:
      return std::log1p(a);
    case Code::kExpm1:
      return std::expm1(a);
    case Code::kFloor:
      return std::floor(a);
    case Code::kCeil:
      return std::ceil(a);
    case Code::kRound:
      return std::nearbyint(a);
    case Code::kTrunc:
      return std::trunc(a);
    case Code::kAdd:
      return a + b;
    case Code::kSub:
      return a - b;
    case Code::kMul:
      return a * b;
    case Code::kDiv:
      return a / b;
    case Code::kFloorDiv:
      return b == 0 ? a / b : floor_quotient(a, b);
    case Code::kFloorMod:
      return floor_remainder(a, b);
    case Code::kAtan2:
      return std::atan2(a, b);
    case Code::kPow:
      return std::pow(a, b);
    case Code::kMax:
      return a > b || std::isnan(a) ? a : b;
    case Code::kMin:
      return a < b || std::isnan(a) ? a : b;
    default:
      throw Error(describe(code) + " does not take floats");
  }
}

// T is int64_t, or uint64_t for that type alone. Results are bits that the caller wraps.
template <typename T>
uint64_t floor_division(Code code, T a, T b) {
  const bool divides = code == Code::kFloorDiv;
  if (b == 0) return 0;
  if (std::cmp_equal(b, -1)) return divides ? 0 - static_cast<uint64_t>(a) : 0;
  const T rest = a % b;
  const bool rounded_up = rest != 0 && std::cmp_less(rest, 0) != std::cmp_less(b, 0);
  if (divides) return rounded_up ? a / b - 1 : a / b;
  return rounded_up ? rest + b : rest;
}

template <typename T>
uint64_t integer_power(T base, T exponent) {
  if (std::cmp_less(exponent, 0) && base != 1 && !std::cmp_equal(base, -1)) return 0;
  uint64_t result = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto left = static_cast<uint64_t>(exponent); left != 0; left >>= 1, square *= square) {
    if ((left & 1) != 0) result *= square;
  }
  return result;
}

template <typename T>
uint64_t integer_result(Code code, T a, T b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  switch (code) {
    case Code::kNeg:
      return 0 - x;
    case Code::kAbs:
      return std::cmp_less(a, 0) ? 0 - x : x;
    case Code::kBitNot:
      return ~x;
    case Code::kNot:
      return x == 0 ? 1 : 0;
    case Code::kAdd:
      return x + y;
    case Code::kSub:
      return x - y;
    case Code::kMul:
      return x * y;
    case Code::kDiv:
    case Code::kMod:
      if (std::cmp_less(a, 0) || b <= 0) {
        throw Error(fmt::format("{}({}, {}) is not defined", describe(code), a, b));
      }
      return code == Code::kDiv ? x / y : x % y;
    case Code::kFloorDiv:
    case Code::kFloorMod:
      return floor_division(code, a, b);
    case Code::kPow:
      return integer_power(a, b);
    case Code::kMax:
      return std::max(a, b);
    case Code::kMin:
      return std::min(a, b);
    case Code::kXor:
      return x ^ y;
    case Code::kAnd:
      return x & y;
    case Code::kOr:
      return x | y;
    default:
      throw Error(describe(code) + " does not take integers");
  }
}

// Floats are held in float64. A step function, such as a comparison, must see them rounded to their
// own type.
double rounded(double value, DType type) {
  return type == DType::kFloat32 ? static_cast<float>(value) : value;
}

Scalar arithmetic(Code code, DType type, Scalar a, Scalar b) {
  if (is_float(type)) {
    const bool jumps = (code >= Code::kFloor && code <= Code::kTrunc) || code == Code::kFloorDiv ||
                       code == Code::kFloorMod;
    return of_real(jumps ? real_result(code, rounded(a.real, type), rounded(b.real, type))
                         : real_result(code, a.real, b.real));
  }
  const uint64_t bits = type == DType::kUInt64
                            ? integer_result<uint64_t>(code, a.integer, b.integer)
                            : integer_result<int64_t>(code, a.integer, b.integer);
  return of_integer(wrapped(static_cast<int64_t>(bits), type));
}

template <typename T>
bool compare(Code code, T a, T b) {
  if (code == Code::kEqual) return a == b;
  return code == Code::kLess ? a < b : a <= b;
}

bool compare(Code code, DType type, Scalar a, Scalar b) {
  if (is_float(type)) return compare(code, rounded(a.real, type), rounded(b.real, type));
  return type == DType::kUInt64 ? compare<uint64_t>(code, a.integer, b.integer)
                                : compare(code, a.integer, b.integer);
}

Scalar convert(Scalar value, DType from, DType to) {
  if (is_float(from) && to >= DType::kFloat32) return value;
  std::array<std::byte, sizeof(double)> element{};
  if (is_float(from)) {
    store_element(to, element.data(), 0, rounded(value.real, from));
  } else if (from == DType::kUInt64) {
    store_element(to, element.data(), 0, static_cast<uint64_t>(value.integer));
  } else {
    store_element(to, element.data(), 0, value.integer);
  }
  return is_float(to) ? of_real(load_element<double>(to, element.data(), 0))
                      : of_integer(load_element<int64_t>(to, element.data(), 0));
}

}  // namespace

Scalar evaluate_operation(const Term& term, DType argument_type,
                          const std::array<Scalar, 3>& args) {
  const auto& [a, b, c] = args;
  switch (term.code) {
    case Code::kCast:
      return convert(a, argument_type, term.type);
    case Code::kLess:
    case Code::kLessEqual:
    case Code::kEqual:
      return of_integer(compare(term.code, argument_type, a, b) ? 1 : 0);
    case Code::kSelect:
      return a.integer != 0 ? b : c;
    case Code::kUniform:
      return of_real(random_uniform(a.integer, b.integer, c.integer));
    case Code::kNormal:
      return of_real(random_normal(a.integer, b.integer, c.integer));
    case Code::kRandomWord:
      return of_integer(random_word(a.integer, b.integer, c.integer));
    case Code::kStochasticRound:
      return of_real(
          round_stochastically(static_cast<float>(a.real), static_cast<uint32_t>(b.integer)));
    default:
      return arithmetic(term.code, term.type, a, b);
  }
}

std::vector<Scalar> combine(const Term& reduction, const std::vector<Scalar>& a,
                            const std::vector<Scalar>& b) {
  const Reducer* reducer = reduction.reducer;
  if (reducer == nullptr)
    return {arithmetic(code_of(reduction.combiner), reduction.type, a[0], b[0])};
  return reducer->apply(a, b, [&](const Term& term, std::vector<Scalar> args) {
    if (args.empty()) return Scalar{term.real, term.integer};
    args.resize(3);
    return evaluate_operation(term, reducer->terms[term.args[0]].type, {args[0], args[1], args[2]});
  });
}

}  // namespace shardwright::internal
