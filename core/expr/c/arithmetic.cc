#include "core/expr/c/arithmetic.h"

#include <fmt/format.h>

#include <charconv>
#include <limits>
#include <numbers>
#include <set>

#include "core/base/error.h"
#include "core/base/promotion.h"

namespace shardwright::internal::te {
namespace {

using shardwright::te::call;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Expr typed(const Expr& number, DType type) { return number.astype(type); }

// C's integer promotion: a type that is narrower than an int is computed as an int.
DType promoted(DType type) {
  return is_float(type) ? widen(type) : size_of(type) < 4 ? DType::kInt32 : type;
}

DType usual_type(const Expr& x, const Expr& y) {
  const DType a = promoted(x.dtype());
  const DType b = promoted(y.dtype());
  if (is_float(a) || is_float(b)) return std::max(a, b);
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_unsigned(a) ? a : b;
}

// C's remainder, which has the sign of `a`.
Expr c_remainder(const Expr& a, const Expr& b) {
  const Expr floored = a % b;
  return if_then_else(floored != 0 && ((a < 0) != (b < 0)), floored - b, floored);
}

Expr fmod(const Expr& a, const Expr& b) {
  return if_then_else(a < 0, -(abs(a) % abs(b)), a % abs(b));
}

}  // namespace

Expr c_number(const std::string& text) {
  const bool is_hex = text.starts_with("0x") || text.starts_with("0X");
  const char* const end = text.data() + text.size();
  const auto suffix = [&](const char* from) {
    std::string letters(from, end);
    for (char& letter : letters) letter |= ' ';
    return letters;
  };
  if (!is_hex && text.find_first_of(".eE") != std::string::npos) {
    double value = 0;
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error == std::errc() && (stop == end || suffix(stop) == "f"))
      return typed(value, stop == end ? DType::kFloat64 : DType::kFloat32);
  } else {
    static const std::set<std::string> kSuffixes = {"", "u", "l", "ll", "ul", "ull", "lu", "llu"};
    uint64_t value = 0;
    const auto [stop, error] = std::from_chars(text.data() + (is_hex ? 2 : 0), end, value,
                                               is_hex           ? 16
                                               : text[0] == '0' ? 8
                                                                : 10);
    const std::string letters = suffix(stop);
    if (error == std::errc() && kSuffixes.contains(letters)) {
      const bool has_u = letters.find('u') != std::string::npos;
      const DType narrow =
          has_u || (text[0] == '0' && value > INT32_MAX) ? DType::kUInt32 : DType::kInt32;
      if (letters.find('l') == std::string::npos && value <= highest_of(narrow))
        return typed(value, narrow);
      return typed(value, has_u || value > INT64_MAX ? DType::kUInt64 : DType::kInt64);
    }
  }
  throw ValueError(fmt::format("\"{:.40}\" is not a number that a C type holds", text));
}

Expr c_unary(const std::string& sign, const Expr& x) {
  if (sign == "!") return !x;
  const Expr value = x.astype(promoted(x.dtype()));
  return sign == "+" ? value : sign == "-" ? -value : ~value;
}

Expr c_binary(const std::string& sign, const Expr& a, const Expr& b) {
  static const std::map<std::string, const char*> kPlain = {
      {"+", "add"},        {"-", "subtract"},    {"*", "multiply"},    {"/", "divide"},
      {"<", "less"},       {"<=", "less_equal"}, {">", "greater"},     {">=", "greater_equal"},
      {"==", "equal"},     {"!=", "not_equal"},  {"&", "bitwise_and"}, {"|", "bitwise_or"},
      {"^", "bitwise_xor"}};
  if (sign == "&&") return a && b;
  if (sign == "||") return a || b;
  const bool shifts = sign == "<<" || sign == ">>";
  const DType type = usual_type(a, b);
  if (is_float(type) && (shifts || sign == "%"))
    throw TypeError(fmt::format("{} takes integers", sign));
  if (shifts) {
    const Expr value = a.astype(promoted(a.dtype()));
    const auto power = [&](const Expr& n) {
      return pow(typed(2, value.dtype()), n.astype(value.dtype()));
    };
    // A shift is done in two steps, since the highest power of two is negative.
    return sign == "<<" ? value * power(b)
                        : floor_divide(floor_divide(value, power(floor_divide(b, 2))),
                                       power(b - floor_divide(b, 2)));
  }
  const Expr x = a.astype(type);
  const Expr y = b.astype(type);
  if (sign == "%") return c_remainder(x, y);
  if (sign == "/" && !is_float(type)) return floor_divide(x - c_remainder(x, y), y);
  return call(kPlain.at(sign), {x, y});
}

Expr c_choice(const Expr& condition, const Expr& a, const Expr& b) {
  const DType type = a.dtype() == b.dtype() ? a.dtype() : usual_type(a, b);
  return if_then_else(condition, a.astype(type), b.astype(type));
}

std::optional<Expr> c_constant(const std::string& name) {
  using Single = std::numeric_limits<float>;
  using Double = std::numeric_limits<double>;
  static const std::map<std::string, Expr> kConstants = {
      {"true", typed(true, DType::kBool)},
      {"false", typed(false, DType::kBool)},
      {"INFINITY", typed(kInfinity, DType::kFloat32)},
      {"CUDART_INF", typed(kInfinity, DType::kFloat64)},
      {"CUDART_INF_F", typed(kInfinity, DType::kFloat32)},
      {"inf", typed(kInfinity, DType::kFloat32)},
      {"NAN", typed(Double::quiet_NaN(), DType::kFloat32)},
      {"M_PI", typed(std::numbers::pi, DType::kFloat64)},
      {"M_E", typed(std::numbers::e, DType::kFloat64)},
      {"FLT_MAX", typed(Single::max(), DType::kFloat32)},
      {"DBL_MAX", typed(Double::max(), DType::kFloat64)},
      {"INT_MAX", typed(INT32_MAX, DType::kInt32)},
      {"INT_MIN", typed(INT32_MIN, DType::kInt32)},
      {"LLONG_MAX", typed(INT64_MAX, DType::kInt64)},
      {"LLONG_MIN", typed(INT64_MIN, DType::kInt64)}};
  const auto found = kConstants.find(name);
  return found == kConstants.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Expr> c_function(const std::string& name, const Exprs& args) {
  static const std::set<std::string> kOfOne = {
      "abs",  "fabs",  "exp",   "expm1", "log",   "log1p", "log2",    "log10", "exp2",
      "sqrt", "rsqrt", "tanh",  "erf",   "sin",   "cos",   "tan",     "atan",  "floor",
      "ceil", "rint",  "round", "trunc", "isnan", "isinf", "isfinite"};
  static const std::set<std::string> kOfTwo = {"pow",  "atan2", "min",  "max",
                                               "fmin", "fmax",  "fmod", "hypot"};
  const auto is_known = [](const std::string& each) {
    return kOfOne.contains(each) || kOfTwo.contains(each);
  };
  const bool is_single = !is_known(name) && name.ends_with('f');
  const std::string base = is_single ? name.substr(0, name.size() - 1) : name;
  if (!is_known(base)) return std::nullopt;
  const size_t arity = kOfOne.contains(base) ? 1 : 2;
  if (args.size() != arity)
    throw TypeError(fmt::format("{} takes {} argument(s), not {}", name, arity, args.size()));
  DType type = is_single ? DType::kFloat32 : usual_type(args[0], args.back());
  if (!is_float(type) && base != "abs" && base != "min" && base != "max") type = DType::kFloat64;
  const Expr a = args[0].astype(type);
  const Expr b = args.back().astype(type);
  if (base == "min" || base == "max") return call(base + "imum", {a, b});
  if (base == "fmin" || base == "fmax")
    return if_then_else((base == "fmin" ? a < b : a > b) || isnan(b), a, b);
  if (base == "fmod") return fmod(a, b);
  if (base == "hypot") {
    const Expr large = maximum(abs(a), abs(b));
    const Expr ratio = minimum(abs(a), abs(b)) / large;
    return if_then_else(large == 0 || large == kInfinity, large, large * sqrt(1 + ratio * ratio));
  }
  if (base == "isinf") return abs(a) == kInfinity;
  if (base == "isfinite") return abs(a) < kInfinity;
  if (base == "log2" || base == "log10")
    return log(a) * (base == "log2" ? std::numbers::log2e : std::numbers::log10e);
  if (base == "exp2") return pow(2, a);
  if (base == "round")
    return trunc(a) + if_then_else(abs(a - trunc(a)) >= 0.5, if_then_else(a < 0, -1, 1), 0);
  if (arity == 2) return call(base, {a, b});
  return call(base == "fabs" ? "abs" : base == "rint" ? "round" : base, {a});
}

std::optional<DType> c_type_named(const std::string& words) {
  static const auto kTypes = [] {
    std::map<std::string, DType> types = {
        {"bool", DType::kBool},      {"float", DType::kFloat32},   {"double", DType::kFloat64},
        {"half", DType::kFloat16},   {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16},
        {"signed", DType::kInt32},   {"unsigned", DType::kUInt32}, {"size_t", DType::kUInt64},
        {"ptrdiff_t", DType::kInt64}};
    const std::map<std::string, int> integers = {
        {"char", 8},  {"short", 16},    {"short int", 16}, {"int", 32},
        {"long", 64}, {"long int", 64}, {"long long", 64}, {"long long int", 64}};
    for (const auto& [name, bits] : integers) {
      const std::string ours = fmt::format("int{}", bits);
      types[name] = types["signed " + name] = types[ours + "_t"] = dtype_named(ours);
      types["unsigned " + name] = types["u" + ours + "_t"] = dtype_named("u" + ours);
    }
    return types;
  }();
  const auto found = kTypes.find(words);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace shardwright::internal::te
