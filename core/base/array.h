// A dense, row-major tensor in host memory.
#pragma once

#include <cstddef>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "core/base/types.h"

namespace shardwright {

// The element type of bool, float, double or an integer type of C++.
template <typename T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "no element type is like this one");
  constexpr bool kSigned = std::is_signed_v<T>;
  if (std::is_same_v<T, bool>) return DType::kBool;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  if (sizeof(T) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
  if (sizeof(T) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
  if (sizeof(T) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
  return kSigned ? DType::kInt64 : DType::kUInt64;
}

class Array {
 public:
  // A float32 scalar zero.
  Array() : Array(DType::kFloat32, {}) {}
  // All zeros.
  Array(DType dtype, Shape shape);
  // `values` in row-major order, each converted to `dtype`.
  Array(DType dtype, Shape shape, const std::vector<double>& values);

  // `values` in row-major order, in their own type.
  template <typename T>
  static Array of(Shape shape, const std::vector<T>& values) {
    Array array(dtype_of<T>(), std::move(shape));
    array.check_count(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const T value = values[i];
      std::memcpy(&array.bytes_[i * sizeof(T)], &value, sizeof(T));
    }
    return array;
  }
  // A copy of elements as they lie in memory. Any bool that is not 0 becomes 1.
  static Array from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return element_count(shape_); }

  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  // One element by its row-major index, converted from or to the array's type.
  double get(int64_t index) const;
  void set(int64_t index, double value);
  std::vector<double> values() const;
  // The elements converted to T, with no double in between.
  template <typename T>
  std::vector<T> values_as() const {
    const Array converted = cast(dtype_of<T>());
    std::vector<T> values(size());
    for (size_t i = 0; i < values.size(); ++i) {
      T value;
      std::memcpy(&value, &converted.bytes_[i * sizeof(T)], sizeof(T));
      values[i] = value;
    }
    return values;
  }

  // Integers wrap. A float goes toward zero and is clamped to an integer type, and NaN gives 0.
  Array cast(DType dtype) const;
  Array slice(const Box& box) const;
  // Overwrites `box` with `part`, which has the box's shape and this array's type.
  void assign(const Box& box, const Array& part);

  // The same type, shape and bits.
  bool operator==(const Array&) const = default;

 private:
  void check_count(size_t count) const;

  DType dtype_;
  Shape shape_;
  std::vector<std::byte> bytes_;
};

// Whole tensors by name: feeds, gradients or parameters.
using Arrays = std::map<std::string, Array, std::less<>>;

namespace internal {

constexpr size_t kMaxDimensions = 12;
constexpr int64_t kMaxElements = int64_t{1} << 48;

// Throws a ValueError if a size is below `least`, or the shape is past the limits above.
void check_shape(const Shape& shape, int64_t least);

// Copies `shape` elements of `width` bytes between two strided tensors. Strides count elements.
void copy_strided(const Shape& shape, int64_t width, const std::byte* from,
                  const Shape& from_strides, std::byte* to, const Shape& to_strides);

}  // namespace internal
}  // namespace shardwright
