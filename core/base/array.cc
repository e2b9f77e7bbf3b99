#include "core/base/array.h"

#include <fmt/format.h>

#include <cstring>

#include "core/base/element.h"
#include "core/base/error.h"

namespace shardwright {
namespace {

// The offset of a box's first element, once the box is known to lie within `shape`.
int64_t checked_offset(const Box& box, const Shape& shape) {
  if (box.size() != shape.size()) {
    throw ValueError(fmt::format("a box of {} dimensions does not fit an array of shape {}",
                                 box.size(), to_string(shape)));
  }
  int64_t offset = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box[d].begin < 0 || box[d].begin > box[d].end || box[d].end > shape[d]) {
      throw ValueError(fmt::format("the range {}:{} is outside dimension {} of shape {}",
                                   box[d].begin, box[d].end, d, to_string(shape)));
    }
    offset = offset * shape[d] + box[d].begin;
  }
  return offset;
}

void check_index(int64_t index, int64_t size) {
  if (index < 0 || index >= size) {
    throw ValueError(fmt::format("index {} is outside an array of {} elements", index, size));
  }
}

// T must be able to hold every element of `from`.
template <typename T>
void convert_through(const Array& from, Array& to) {
  const std::byte* source = from.bytes().data();
  std::byte* target = to.bytes().data();
  for (int64_t i = 0, count = from.size(); i < count; ++i) {
    internal::store_element(to.dtype(), target, i,
                            internal::load_element<T>(from.dtype(), source, i));
  }
}

}  // namespace

Array::Array(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  internal::check_shape(shape_, 0);
  bytes_.resize(size() * size_of(dtype));
}

Array::Array(DType dtype, Shape shape, const std::vector<double>& values)
    : Array(dtype, std::move(shape)) {
  check_count(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) set(i, values[i]);
}

Array Array::from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes) {
  internal::check_shape(shape, 0);
  const internal::TensorType type{dtype, std::move(shape)};
  if (std::ssize(bytes) != type.bytes()) {
    throw ValueError(fmt::format("an array of {} needs {} bytes, not {}", describe(type),
                                 type.bytes(), bytes.size()));
  }
  Array array(dtype, {0});
  array.shape_ = type.shape;
  array.bytes_.assign(bytes.begin(), bytes.end());
  if (dtype == DType::kBool) {
    for (std::byte& byte : array.bytes_) byte = static_cast<std::byte>(byte != std::byte{0});
  }
  return array;
}

void Array::check_count(size_t count) const {
  if (static_cast<int64_t>(count) != size()) {
    throw ValueError(fmt::format("an array of shape {} needs {} values, not {}", to_string(shape_),
                                 size(), count));
  }
}

double Array::get(int64_t index) const {
  check_index(index, size());
  return internal::load_element<double>(dtype_, bytes_.data(), index);
}

void Array::set(int64_t index, double value) {
  check_index(index, size());
  internal::store_element(dtype_, bytes_.data(), index, value);
}

std::vector<double> Array::values() const {
  std::vector<double> values(size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = internal::load_element<double>(dtype_, bytes_.data(), i);
  }
  return values;
}

Array Array::cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Array result(dtype, shape_);
  if (is_float(dtype_)) {
    convert_through<double>(*this, result);
  } else if (dtype_ == DType::kUInt64) {
    convert_through<uint64_t>(*this, result);
  } else {
    convert_through<int64_t>(*this, result);
  }
  return result;
}

Array Array::slice(const Box& box) const {
  const int64_t offset = checked_offset(box, shape_);
  Array part(dtype_, internal::shape_of(box));
  if (part.size() == 0) return part;
  const int64_t width = size_of(dtype_);
  internal::copy_strided(part.shape_, width, bytes_.data() + offset * width,
                         internal::dense_strides(shape_), part.bytes_.data(),
                         internal::dense_strides(part.shape_));
  return part;
}

void Array::assign(const Box& box, const Array& part) {
  const int64_t offset = checked_offset(box, shape_);
  const internal::TensorType wanted{dtype_, internal::shape_of(box)};
  const internal::TensorType given{part.dtype_, part.shape_};
  if (given != wanted) {
    throw ValueError(fmt::format("a box of {} cannot take {}", describe(wanted), describe(given)));
  }
  if (part.size() == 0) return;
  const int64_t width = size_of(dtype_);
  internal::copy_strided(part.shape_, width, part.bytes_.data(),
                         internal::dense_strides(part.shape_), bytes_.data() + offset * width,
                         internal::dense_strides(shape_));
}

namespace internal {

void check_shape(const Shape& shape, int64_t least) {
  if (shape.size() > kMaxDimensions) {
    throw ValueError(
        fmt::format("{} dimensions are past the limit of {}", shape.size(), kMaxDimensions));
  }
  double count = 1;
  for (int64_t size : shape) {
    if (size < least) {
      throw ValueError(
          fmt::format("every size in the shape {} must be at least {}", to_string(shape), least));
    }
    count *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (count > static_cast<double>(kMaxElements)) {
    throw ValueError(
        fmt::format("the shape {} is past the limit of 2^48 elements", to_string(shape)));
  }
}

void copy_strided(const Shape& shape, int64_t width, const std::byte* from,
                  const Shape& from_strides, std::byte* to, const Shape& to_strides) {
  if (element_count(shape) == 0) return;
  // The trailing dimensions that are dense on both sides move as one run.
  size_t outer = shape.size();
  int64_t run = 1;
  while (outer > 0 && (shape[outer - 1] == 1 ||
                       (from_strides[outer - 1] == run && to_strides[outer - 1] == run))) {
    run *= shape[--outer];
  }
  Shape at(outer, 0);
  int64_t source = 0;
  int64_t target = 0;
  while (true) {
    std::memcpy(to + target * width, from + source * width, run * width);
    size_t d = outer;
    for (; d > 0 && ++at[d - 1] == shape[d - 1]; --d) {
      at[d - 1] = 0;
      source -= (shape[d - 1] - 1) * from_strides[d - 1];
      target -= (shape[d - 1] - 1) * to_strides[d - 1];
    }
    if (d == 0) return;
    source += from_strides[d - 1];
    target += to_strides[d - 1];
  }
}

}  // namespace internal
}  // namespace shardwright
