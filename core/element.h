// One element of host memory, read or written as a double or an int64.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/types.h"

namespace shardwright::internal {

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

template <typename T>
T load_element(DType dtype, const std::byte* data, int64_t index) {
  switch (dtype) {
    case DType::kBool:
      return static_cast<T>(load_raw<uint8_t>(data, index) != 0);
    case DType::kInt32:
      return static_cast<T>(load_raw<int32_t>(data, index));
    case DType::kInt64:
      return static_cast<T>(load_raw<int64_t>(data, index));
    case DType::kBFloat16:
      return static_cast<T>(from_bfloat16(load_raw<uint16_t>(data, index)));
    case DType::kFloat32:
      return static_cast<T>(load_raw<float>(data, index));
    case DType::kFloat64:
      break;
  }
  return static_cast<T>(load_raw<double>(data, index));
}

template <typename T>
void store_element(DType dtype, std::byte* data, int64_t index, T value) {
  switch (dtype) {
    case DType::kBool:
      return store_raw<uint8_t>(data, index, value != 0);
    case DType::kInt32:
      return store_raw(data, index, static_cast<int32_t>(value));
    case DType::kInt64:
      return store_raw(data, index, static_cast<int64_t>(value));
    case DType::kBFloat16:
      return store_raw(data, index, to_bfloat16(static_cast<float>(value)));
    case DType::kFloat32:
      return store_raw(data, index, static_cast<float>(value));
    case DType::kFloat64:
      return store_raw(data, index, static_cast<double>(value));
  }
}

}  // namespace shardwright::internal
