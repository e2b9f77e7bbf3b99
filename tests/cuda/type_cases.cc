#include "tests/cuda/type_cases.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/generate.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal {
namespace {

using enum Code;
__extension__ using Wide = __int128;
using Function = std::function<Number(Number, Number)>;

constexpr Number kInfiniteNumber = INFINITY;
constexpr int kTypeCount = 13;

Number span_of(DType dtype) { return std::ldexp(1.0L, static_cast<int>(8 * size_of(dtype))); }
Number least(DType dtype) { return is_unsigned(dtype) ? 0 : -span_of(dtype) / 2; }
Number greatest(DType dtype) { return least(dtype) + span_of(dtype) - 1; }

int digits_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::kFloat16 ? 11 : 8;
  return dtype == DType::kFloat32 ? 24 : 53;
}

Number nearest(Number x, DType dtype) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int other_top = dtype == DType::kFloat64 ? 1023 : 127;
  const int top = dtype == DType::kFloat16 ? 15 : other_top;
  const Number step = std::ldexp(1.0L, std::max(std::ilogb(x), 1 - top) + 1 - digits_of(dtype));
  const Number result = std::nearbyint(x / step) * step;
  return std::abs(result) < std::ldexp(2.0L, top) ? result : x * kInfiniteNumber;
}

Number modulo(Wide x, DType dtype) {
  if (dtype == DType::kBool) return x != 0 ? 1 : 0;
  const auto low = static_cast<Wide>(least(dtype));
  return static_cast<Number>(((x - low) & (static_cast<Wide>(span_of(dtype)) - 1)) + low);
}

Number converted(Number x, DType from, DType to) {
  if (to == DType::kBool) return x != 0 ? 1 : 0;
  if (is_float(to)) return nearest(to == DType::kBFloat16 ? nearest(x, DType::kFloat32) : x, to);
  if (!is_float(from)) return modulo(static_cast<Wide>(x), to);
  return std::isnan(x) ? 0 : std::clamp(std::trunc(x), least(to), greatest(to));
}

Array array_of(DType dtype, const Numbers& values) {
  if (is_float(dtype)) return {dtype, {std::ssize(values)}, {values.begin(), values.end()}};
  std::vector<uint64_t> bits;
  for (const Number value : values) bits.push_back(static_cast<uint64_t>(static_cast<Wide>(value)));
  return Array::of({std::ssize(bits)}, bits).cast(dtype);
}

Numbers awkward_values(DType dtype) {
  Numbers values = {0, 1, -1, 2, 7, -3};
  if (is_float(dtype)) {
    values.insert(values.end(),
                  {-0.0L, 0.1L, 0.5L, -1.5L, 2.5L, 300, kInfiniteNumber, -kInfiniteNumber, NAN});
  } else {
    const Number half = span_of(dtype) / 2;
    values.insert(values.end(), {half - 1, half, half + 1, half / 2 + 1, 100});
  }
  for (Number& value : values) value = converted(value, dtype, dtype);
  return values;
}

// Collects the outputs of a body, each with what it should hold.
class CaseWriter {
 public:
  using Write = std::function<void(Body&, CaseWriter&)>;

  static TypeCase make(const std::vector<TensorType>& types, const std::vector<Numbers>& inputs,
                       const Write& write) {
    CaseWriter writer;
    TypeCase& made = writer.made_;
    made.call = codegen::make_call(types, [&](Body& body) { write(body, writer); });
    made.call.name = describe(types[0]);
    made.call.workspace_bytes = std::max(generated_workspace_bytes(made.call, DeviceKind::kCpu),
                                         generated_workspace_bytes(made.call, DeviceKind::kCuda));
    made.start = random_contents(made.call);
    for (int k = 0; k < std::ssize(inputs); ++k)
      made.start[k] = array_of(types[k].dtype, inputs[k]);
    return made;
  }

  void add(const Exprs& at, Expr value, DType dtype, TypeCase::Result result) {
    value.body->store(at, value, dtype);
    made_.results.push_back(std::move(result));
  }

 private:
  TypeCase made_;
};

Number floor_quotient(Number a, Number b) {
  if (b == 0) return a / b;
  if (std::isinf(a)) return NAN;
  return std::isinf(b) && a * b < 0 ? -1 : std::floor(a / b);
}

Number floor_remainder(Number a, Number b) {
  const Number quotient = floor_quotient(a, b);
  return quotient == 0 ? a : std::fma(-b, quotient, a);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a whole expression.
#define OF(T, expression) []([[maybe_unused]] T a, [[maybe_unused]] T b) -> T { return expression; }

std::map<Code, Function> float_operations() {
  return {{kNeg, OF(Number, -a)},
          {kAbs, OF(Number, std::abs(a))},
          {kTan, OF(Number, std::tan(a))},
          {kAtan, OF(Number, std::atan(a))},
          {kLog1p, OF(Number, std::log1p(a))},
          {kExpm1, OF(Number, std::expm1(a))},
          {kFloor, OF(Number, std::floor(a))},
          {kCeil, OF(Number, std::ceil(a))},
          {kRound, OF(Number, std::isinf(a) ? a : a - std::remainder(a, 1.0L))},
          {kTrunc, OF(Number, std::trunc(a))},
          {kAdd, OF(Number, a + b)},
          {kSub, OF(Number, a - b)},
          {kMul, OF(Number, b * a)},
          {kDiv, OF(Number, a / b)},
          {kFloorDiv, floor_quotient},
          {kFloorMod, floor_remainder},
          {kAtan2, OF(Number, std::atan2(a, b))},
          {kMax, OF(Number, std::isnan(a) || std::isnan(b) ? NAN : std::max(a, b))},
          {kMin, OF(Number, std::isnan(a) || std::isnan(b) ? NAN : std::min(a, b))}};
}

// Only the low 64 bits matter.
Wide product(Wide a, Wide b) { return Wide{static_cast<uint64_t>(a) * static_cast<uint64_t>(b)}; }

Wide power(Wide a, Wide b) {
  if (b < 0) return a == 1 || a == -1 ? power(a, -b) : 0;
  return b == 0 ? 1 : product(power(product(a, a), b / 2), b % 2 == 0 ? 1 : a);
}

Wide modulus(Wide a, Wide b) { return b == 0 ? 0 : (a % b + b) % b; }

std::map<Code, std::function<Wide(Wide, Wide)>> integer_operations(DType dtype) {
  std::map<Code, std::function<Wide(Wide, Wide)>> operations = {
      {kAdd, OF(Wide, a + b)},          {kMul, product},
      {kMax, OF(Wide, std::max(a, b))}, {kMin, OF(Wide, std::min(a, b))},
      {kAnd, OF(Wide, (a & b))},        {kOr, OF(Wide, a | b)},
      {kXor, OF(Wide, a ^ b)},          {kNot, OF(Wide, a == 0 ? 1 : 0)}};
  if (dtype == DType::kBool) return operations;
  operations.insert({{kNeg, OF(Wide, -a)},
                     {kAbs, OF(Wide, a < 0 ? -a : a)},
                     {kBitNot, OF(Wide, -1 - a)},
                     {kSub, OF(Wide, a - b)},
                     {kPow, power},
                     {kFloorMod, modulus},
                     {kFloorDiv, OF(Wide, b == 0 ? 0 : (a - modulus(a, b)) / b)}});
  return operations;
}

std::map<Code, Function> comparisons() {
  return {{kLess, OF(Number, a < b ? 1 : 0)},
          {kLessEqual, OF(Number, a <= b ? 1 : 0)},
          {kEqual, OF(Number, a == b ? 1 : 0)}};
}

#undef OF

std::map<Code, Function> operations(DType dtype) {
  std::map<Code, Function> result;
  if (is_float(dtype)) {
    for (const auto& [code, exact] : float_operations()) {
      result[code] = [dtype, exact = exact](Number a, Number b) {
        return nearest(nearest(exact(a, b), widen(dtype)), dtype);
      };
    }
    return result;
  }
  for (const auto& [code, exact] : integer_operations(dtype)) {
    result[code] = [dtype, exact = exact](Number a, Number b) {
      return modulo(exact(static_cast<Wide>(a), static_cast<Wide>(b)), dtype);
    };
  }
  return result;
}

Numbers on_pairs(const Numbers& rows, const Numbers& columns, const Function& function) {
  Numbers results;
  for (const Number a : rows) {
    for (const Number b : columns) results.push_back(function(a, b));
  }
  return results;
}

TypeCase elementwise_case(DType dtype) {
  const Numbers values = awkward_values(dtype);
  std::vector<TensorType> types = {{dtype, {std::ssize(values)}}};
  std::vector<Numbers> inputs = {values};
  for (const DType other : {DType::kInt8, DType::kUInt32, DType::kInt64, DType::kUInt64}) {
    if (is_float(dtype)) break;
    types.push_back({other, types[0].shape});
    inputs.push_back(awkward_values(other));
  }
  return CaseWriter::make(types, inputs, [&](Body& body, CaseWriter& writer) {
    const Exprs at = body.indices({std::ssize(values), std::ssize(values)});
    const Expr a = body.load(0, {at[0]});
    const Expr b = body.load(0, {at[1]});
    const auto add = [&](std::string name, Expr value, DType type, const Function& function,
                         int input = 0, Number tolerance = 0) {
      writer.add(at, value, type,
                 {std::move(name), on_pairs(values, inputs[input], function), tolerance});
    };
    for (const auto& [code, function] : operations(dtype)) {
      const bool is_library = (code >= kTan && code <= kExpm1) || code == kAtan2;
      const bool may_differ = is_library || (dtype == DType::kFloat64 && code >= kAdd);
      add(describe(code), code <= kNot ? unary(code, a) : binary(code, a, b), dtype, function, 0,
          may_differ ? std::ldexp(is_half(dtype) ? 2.0L : 8.0L, -digits_of(dtype)) : 0);
    }
    for (const auto& [code, function] : comparisons()) {
      for (int k = 0; k < std::ssize(types); ++k) {
        add(describe(code) + " with " + to_string(types[k].dtype),
            binary(code, a, body.load(k, {at[1]})), DType::kBool, function, k);
      }
    }
    for (int number = 0; number < kTypeCount; ++number) {
      const auto to = static_cast<DType>(number);
      add("cast to " + to_string(to), a, to,
          [&](Number x, Number) { return converted(x, dtype, to); });
    }
    // With no store in between, a sum must still wrap or round before it is used. The
    // reference holds a float32 in float64.
    const Function sum = operations(dtype).at(kAdd);
    add(
        "sum, widened", cast(cast(a + b, dtype), DType::kFloat64), DType::kFloat64,
        [&](Number x, Number y) { return nearest(sum(x, y), DType::kFloat64); }, 0,
        dtype == DType::kFloat32 ? 0x1p-23L : 0);
    if (is_float(dtype)) return;
    for (const Attr& limit : {Attr(int64_t{-1}), Attr(INT64_MAX), Attr(UINT64_MAX - 2)}) {
      const auto* large = std::get_if<uint64_t>(&limit);
      const Number exact = large != nullptr ? Number(*large) : Number(std::get<int64_t>(limit));
      add("less than " + describe(Attrs{{"limit", limit}}),
          a < body.number(limit, large != nullptr ? DType::kUInt64 : DType::kInt64), DType::kBool,
          [&](Number x, Number) { return x < exact ? 1.0L : 0.0L; });
    }
  });
}

TypeCase reduction_case(DType dtype) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kColumns = 304;
  // The first rows hold one value each, which a wrong identity would beat. Float sums are exact.
  const Numbers pool = is_float(dtype) ? Numbers{-3, 2, 7, -1, 0.5L} : awkward_values(dtype);
  Numbers values;
  for (int64_t k = 0; k < kRows * kColumns; ++k) values.push_back(pool[k * k / 7 % pool.size()]);
  std::fill_n(values.begin(), kColumns, *std::min_element(pool.begin(), pool.end()));
  std::fill_n(values.begin() + kColumns, kColumns, *std::max_element(pool.begin(), pool.end()));
  const auto write = [&](Body& body, CaseWriter& writer) {
    const Exprs at = body.indices({kRows, kColumns});
    for (const Combiner combiner : {Combiner::kSum, Combiner::kMax, Combiner::kMin}) {
      const Function step = operations(widen(dtype)).at(code_of(combiner));
      for (const int kept : {0, 1}) {
        Numbers totals;
        for (int64_t k = 0; k < std::ssize(values); ++k) {
          const int64_t place = kept == 0 ? k / kColumns : k % kColumns;
          if (place == std::ssize(totals)) {
            totals.push_back(values[k]);
          } else {
            totals[place] = step(totals[place], values[k]);
          }
        }
        for (Number& total : totals) total = converted(total, dtype, dtype);
        writer.add({at[kept]}, body.reduce(combiner, body.load(0, at), {at[1 - kept]}), dtype,
                   {describe(combiner) + (kept == 0 ? " of rows" : " of columns"), totals});
      }
    }
  };
  return CaseWriter::make({{dtype, {kRows, kColumns}}}, {values}, write);
}

TypeCase float16_case() {
  constexpr int kFinite = 0x7c00;
  Numbers halves;
  Numbers ties;
  for (int bits = 0; bits < kFinite; ++bits) {
    const Number step = std::ldexp(bits % 3 == 0 ? -1.0L : 1.0L, std::max(bits / 1024, 1) - 25);
    halves.push_back(step * (bits < 1024 ? bits : 1024 + bits % 1024));
    ties.push_back(halves.back() + step / 2);
  }
  const std::vector<TensorType> types = {{DType::kFloat16, {kFinite}},
                                         {DType::kFloat64, {kFinite}}};
  return CaseWriter::make(types, {halves, ties}, [&](Body& body, CaseWriter& writer) {
    const Exprs at = body.indices({kFinite});
    writer.add(at, body.load(0, at), DType::kFloat32, {"widened", halves});
    for (const double nudge : {-0x1p-22, -0x1p-40, 0.0, 0x1p-40, 0x1p-22}) {
      const DType from = std::abs(nudge) == 0x1p-40 ? DType::kFloat64 : DType::kFloat32;
      Numbers rounded;
      for (const Number tie : ties) rounded.push_back(nearest(tie * (1 + nudge), types[0].dtype));
      writer.add(at, cast(body.load(1, at) * (1 + nudge), from), DType::kFloat16,
                 {"ties in " + to_string(from), rounded});
    }
  });
}

}  // namespace

Numbers numbers_of(const Array& array) {
  const auto widened = [](const auto& values) { return Numbers(values.begin(), values.end()); };
  if (is_float(array.dtype())) return widened(array.values());
  return is_unsigned(array.dtype()) ? widened(array.values_as<uint64_t>())
                                    : widened(array.values_as<int64_t>());
}

std::vector<TypeCase> type_cases() {
  std::vector<TypeCase> cases = {float16_case()};
  for (int number = 0; number < kTypeCount; ++number) {
    cases.push_back(elementwise_case(static_cast<DType>(number)));
    cases.push_back(reduction_case(static_cast<DType>(number)));
  }
  return cases;
}

}  // namespace shardwright::internal
