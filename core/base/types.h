// Element types, shapes and boxes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace shardwright {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

enum class DeviceKind : uint8_t { kCpu, kCuda };

enum class Precision : uint8_t {
  kFp32,       // The graph's own types.
  kTf32,       // The same, but a GPU rounds float32 matrix operands to 10 bits of mantissa.
  kBf16Mixed,  // Activations and matrix operands in bfloat16; the rest in float32.
  kFp64,       // Every float as float64.
};

using Shape = std::vector<int64_t>;

// The indices from `begin` up to, and not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// A part of a tensor: one range for each dimension.
using Box = std::vector<Range>;

// A setting of an op.
using Attr = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, DType,
                          uint64_t,  // Only a number that an int64_t cannot hold.
                          std::vector<double>>;
using Attrs = std::map<std::string, Attr, std::less<>>;

int64_t size_of(DType dtype);
bool is_float(DType dtype);
// Whether it is one of the eight integer types. Bool is not.
bool is_integer(DType dtype);
int64_t element_count(const Shape& shape);

// "float32", "cuda", "bf16-mixed", "[2, 3]".
std::string to_string(DType dtype);
std::string to_string(DeviceKind device);
std::string to_string(Precision precision);
std::string to_string(const Shape& shape);

// The type that `to_string` calls `name`, or a TypeError that lists the names.
DType dtype_named(std::string_view name);

namespace internal {

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  int64_t bytes() const { return element_count(shape) * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

// How partial results become one. No collective takes kCustom, which is a reduction's own function.
enum class Combiner : uint8_t { kSum, kMax, kMin, kCustom };

// The attribute that holds the expressions of a user's op, as bytes.
inline constexpr const char* kDefinitionAttr = "$definition";

// "float32[2, 3]", "sum".
std::string describe(const TensorType& type);
std::string describe(Combiner combiner);
std::string describe(const Attrs& attrs);

// Row-major strides, in elements.
Shape dense_strides(const Shape& shape);
Box whole_box(const Shape& shape);
Shape shape_of(const Box& box);

// Rounds to nearest, ties to even.
uint16_t to_bfloat16(float value);
float from_bfloat16(uint16_t bits);
uint16_t to_float16(double value);
float from_float16(uint16_t bits);

bool is_unsigned(DType dtype);

// An attribute that is known to be there. A value of another type is a TypeError.
template <typename T>
const T& attr(const Attrs& attrs, std::string_view name);

}  // namespace internal
}  // namespace shardwright
