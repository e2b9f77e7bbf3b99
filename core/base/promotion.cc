#include "core/base/promotion.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

bool is_signed(DType dtype) { return is_integer(dtype) && !is_unsigned(dtype); }

// The type that has every number of this kind.
DType own_type(const Attr& number) {
  if (std::holds_alternative<bool>(number)) return DType::kBool;
  if (std::holds_alternative<int64_t>(number)) return DType::kInt64;
  if (std::holds_alternative<uint64_t>(number)) return DType::kUInt64;
  if (std::holds_alternative<double>(number)) return DType::kFloat64;
  throw TypeError(fmt::format("it needs a number, but has {}", describe(Attrs{{"value", number}})));
}

}  // namespace

bool can_promote(DType a, DType b) {
  return !(a == DType::kUInt64 && is_signed(b)) && !(b == DType::kUInt64 && is_signed(a));
}

DType promote(DType a, DType b) {
  if (!can_promote(a, b)) {
    throw TypeError(fmt::format("no integer type holds both {} and {}. Convert one with astype.",
                                to_string(a), to_string(b)));
  }
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::kFloat16 && high == DType::kBFloat16) return DType::kFloat32;
  // DType lists each unsigned type just before the signed one of its size.
  if (is_signed(low) && is_unsigned(high)) {
    return high == DType::kUInt16 ? DType::kInt32 : DType::kInt64;
  }
  if (is_unsigned(low) && is_signed(high) && size_of(low) == size_of(high)) {
    if (low == DType::kUInt8) return DType::kInt16;
    return low == DType::kUInt16 ? DType::kInt32 : DType::kInt64;
  }
  return high;
}

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
DType widen(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }
DType as_float(DType dtype) { return is_float(dtype) ? dtype : DType::kFloat32; }

int64_t lowest_of(DType dtype) {
  return is_signed(dtype) ? -static_cast<int64_t>(highest_of(dtype)) - 1 : 0;
}

uint64_t highest_of(DType dtype) {
  if (dtype == DType::kBool) return 1;
  const int64_t bits = 8 * size_of(dtype) - (is_signed(dtype) ? 1 : 0);
  return std::numeric_limits<uint64_t>::max() >> (64 - bits);
}

int64_t wrapped(int64_t bits, DType dtype) {
  if (dtype == DType::kBool) return bits != 0 ? 1 : 0;
  const int64_t spare = 64 - 8 * size_of(dtype);
  const uint64_t raised = static_cast<uint64_t>(bits) << spare;
  return is_unsigned(dtype) ? static_cast<int64_t>(raised >> spare)
                            : static_cast<int64_t>(raised) >> spare;
}

DType number_type(const Attr& number, DType beside) {
  const DType own = own_type(number);
  if (is_float(own)) return as_float(beside);
  return beside == DType::kBool ? own : beside;
}

bool holds(DType dtype, const Attr& number) {
  const DType own = own_type(number);
  if (is_float(dtype) || own == DType::kBool) return true;
  if (own == DType::kUInt64) return std::get<uint64_t>(number) <= highest_of(dtype);
  if (own == DType::kInt64) {
    const int64_t value = std::get<int64_t>(number);
    return value < 0 ? value >= lowest_of(dtype)
                     : static_cast<uint64_t>(value) <= highest_of(dtype);
  }
  const double value = std::get<double>(number);
  return value == std::trunc(value) && value >= static_cast<double>(lowest_of(dtype)) &&
         value < static_cast<double>(highest_of(dtype)) + 1;
}

DType constant_type(const Attr& number, DType beside) {
  const DType dtype = number_type(number, beside);
  return holds(dtype, number) ? dtype : own_type(number);
}

double real_of(const Attr& number) {
  switch (own_type(number)) {
    case DType::kBool:
      return std::get<bool>(number) ? 1 : 0;
    case DType::kInt64:
      return static_cast<double>(std::get<int64_t>(number));
    case DType::kUInt64:
      return static_cast<double>(std::get<uint64_t>(number));
    default:
      return std::get<double>(number);
  }
}

}  // namespace shardwright::internal
