#include "core/base/types.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/base/error.h"

namespace shardwright {

int64_t size_of(DType dtype) {
  constexpr std::array<int64_t, 13> kSizes = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
  return kSizes.at(static_cast<size_t>(dtype));
}

bool is_float(DType dtype) { return dtype >= DType::kFloat16; }

bool is_integer(DType dtype) { return dtype != DType::kBool && !is_float(dtype); }

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

std::string to_string(DType dtype) {
  constexpr std::array kNames = {"bool",     "uint8",   "int8",   "uint16", "int16",
                                 "uint32",   "int32",   "uint64", "int64",  "float16",
                                 "bfloat16", "float32", "float64"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string to_string(DeviceKind device) { return device == DeviceKind::kCpu ? "cpu" : "cuda"; }

std::string to_string(Precision precision) {
  constexpr std::array kNames = {"fp32", "tf32", "bf16-mixed", "fp64"};
  return kNames.at(static_cast<size_t>(precision));
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

DType dtype_named(std::string_view name) {
  std::vector<std::string> names;
  for (int number = 0; number <= static_cast<int>(DType::kFloat64); ++number) {
    const auto dtype = static_cast<DType>(number);
    if (names.emplace_back(to_string(dtype)) == name) return dtype;
  }
  throw TypeError(fmt::format("\"{}\" is not an element type. The types are {}.", name,
                              fmt::join(names, ", ")));
}

namespace internal {

std::string describe(const TensorType& type) {
  return to_string(type.dtype) + to_string(type.shape);
}

std::string describe(Combiner combiner) {
  constexpr std::array kNames = {"sum", "max", "min", "custom"};
  return kNames.at(static_cast<size_t>(combiner));
}

std::string describe(const Attrs& attrs) {
  const auto text = [](const auto& value) -> std::string {
    if constexpr (requires { to_string(value); }) {
      return to_string(value);
    } else if constexpr (std::is_same_v<decltype(value), const std::vector<double>&>) {
      return fmt::format("[{}]", fmt::join(value, ", "));
    } else {
      return fmt::format("{}", value);
    }
  };
  std::vector<std::string> parts;
  for (const auto& [name, value] : attrs) {
    if (name != kDefinitionAttr) parts.push_back(name + "=" + std::visit(text, value));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

Box whole_box(const Shape& shape) {
  Box box;
  for (int64_t size : shape) box.push_back({0, size});
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape;
  for (const Range& range : box) shape.push_back(range.size());
  return shape;
}

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_float16(double value) {
  if (std::isnan(value)) return 0x7e00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const double size = std::abs(value);
  if (size >= 0x1p16) return sign | 0x7c00;
  // Counts steps of 2^(exponent - 10). A count of 2048 carries into the exponent, as it should.
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
}

float from_float16(uint16_t bits) {
  const uint32_t size = bits & 0x7fffU;
  float value = static_cast<float>(size) * 0x1p-24F;
  if (size >= 0x400) {
    const uint32_t bias = size >= 0x7c00 ? 255 - 31 : 127 - 15;
    value = std::bit_cast<float>((size << 13) + (bias << 23));
  }
  return size == bits ? value : -value;
}

bool is_unsigned(DType dtype) {
  return dtype == DType::kUInt8 || dtype == DType::kUInt16 || dtype == DType::kUInt32 ||
         dtype == DType::kUInt64;
}

template <typename T>
const T& attr(const Attrs& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  const T* value = found == attrs.end() ? nullptr : std::get_if<T>(&found->second);
  if (value == nullptr) {
    throw TypeError(fmt::format("attribute \"{}\" is missing or has the wrong type", name));
  }
  return *value;
}

template const bool& attr(const Attrs&, std::string_view);
template const int64_t& attr(const Attrs&, std::string_view);
template const double& attr(const Attrs&, std::string_view);
template const std::string& attr(const Attrs&, std::string_view);
template const Shape& attr(const Attrs&, std::string_view);
template const DType& attr(const Attrs&, std::string_view);
template const uint64_t& attr(const Attrs&, std::string_view);
template const std::vector<double>& attr(const Attrs&, std::string_view);

}  // namespace internal
}  // namespace shardwright
