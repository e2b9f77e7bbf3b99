// One element of host memory, read or written as a double, an int64_t or a uint64_t.
#pragma once

#include <cstddef>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/base/types.h"

namespace shardwright::internal {

// Converts as static_cast does, so integers wrap; but a float is clamped to an integer type, and
// NaN gives 0.
template <typename To, typename From>
To convert_number(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value > static_cast<From>(Limits::min())) return static_cast<To>(value);
    return value <= static_cast<From>(Limits::min()) ? Limits::min() : 0;
  } else {
    return static_cast<To>(value);
  }
}

template <typename Stored>
Stored load_raw(const std::byte* data, int64_t index) {
  Stored value;
  std::memcpy(&value, data + index * static_cast<int64_t>(sizeof(Stored)), sizeof(Stored));
  return value;
}

template <typename Stored>
void store_raw(std::byte* data, int64_t index, Stored value) {
  std::memcpy(data + index * static_cast<int64_t>(sizeof(Stored)), &value, sizeof(Stored));
}

// Calls `visit` with a zero of the C++ type of `dtype`, which is an integer type, float32 or
// float64.
template <typename Visit>
auto with_native_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kUInt8:
      return visit(uint8_t{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kUInt16:
      return visit(uint16_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kUInt32:
      return visit(uint32_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kUInt64:
      return visit(uint64_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kFloat32:
      return visit(float{});
    default:
      return visit(double{});
  }
}

template <typename T>
T load_element(DType dtype, const std::byte* data, int64_t index) {
  switch (dtype) {
    case DType::kBool:
      return static_cast<T>(load_raw<uint8_t>(data, index) != 0);
    case DType::kFloat16:
      return convert_number<T>(from_float16(load_raw<uint16_t>(data, index)));
    case DType::kBFloat16:
      return convert_number<T>(from_bfloat16(load_raw<uint16_t>(data, index)));
    default:
      return with_native_type(dtype, [&](auto zero) {
        return convert_number<T>(load_raw<decltype(zero)>(data, index));
      });
  }
}

template <typename T>
void store_element(DType dtype, std::byte* data, int64_t index, T value) {
  switch (dtype) {
    case DType::kBool:
      return store_raw<uint8_t>(data, index, value != 0);
    case DType::kFloat16:
      return store_raw(data, index, to_float16(static_cast<double>(value)));
    case DType::kBFloat16:
      return store_raw(data, index, to_bfloat16(static_cast<float>(value)));
    default:
      return with_native_type(
          dtype, [&](auto zero) { store_raw(data, index, convert_number<decltype(zero)>(value)); });
  }
}

}  // namespace shardwright::internal
