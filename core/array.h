// A dense, row-major tensor in host memory.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/types.h"

namespace shardwright {

class Array {
 public:
  // A float32 scalar zero.
  Array() : Array(DType::kFloat32, {}) {}
  // All zeros.
  Array(DType dtype, Shape shape);
  // `values` in row-major order, each converted to `dtype`.
  Array(DType dtype, Shape shape, const std::vector<double>& values);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return element_count(shape_); }

  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  // One element by its row-major index, converted from or to the array's type.
  double get(int64_t index) const;
  void set(int64_t index, double value);
  std::vector<double> values() const;

  Array cast(DType dtype) const;
  Array slice(const Box& box) const;
  // Overwrites `box` with `part`, which has the box's shape and this array's type.
  void assign(const Box& box, const Array& part);

  // The same type, shape and bits.
  bool operator==(const Array&) const = default;

 private:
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
