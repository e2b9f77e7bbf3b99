// Element types: their names, conversions and promotion, and arrays of them.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <sstream>

#include "core/base/array.h"
#include "core/base/error.h"
#include "core/base/promotion.h"

namespace shardwright::internal {
namespace {

using enum DType;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr uint16_t kInfinityBits = 0x7c00;

// By the definition in IEEE 754, with no exponent set aside for infinity.
double float16_value(int bits) {
  const int exponent = bits / 1024;
  return exponent == 0 ? std::ldexp(bits, -24) : std::ldexp(1024 + bits % 1024, exponent - 25);
}

TEST(Float16, EveryValueAndEveryTieConverts) {
  for (int bits = 0; bits < kInfinityBits; ++bits) {
    const double value = float16_value(bits);
    const double tie = (value + float16_value(bits + 1)) / 2;
    for (const int sign : {0, 0x8000}) {
      const double unit = sign == 0 ? 1 : -1;
      ASSERT_EQ(from_float16(sign | bits), unit * value);
      ASSERT_EQ(to_float16(unit * value), sign | bits);
      ASSERT_EQ(to_float16(unit * std::nextafter(tie, 0.0)), sign | bits);
      ASSERT_EQ(to_float16(unit * tie), sign | (bits + bits % 2));
      ASSERT_EQ(to_float16(unit * std::nextafter(tie, 1e9)), sign | (bits + 1));
    }
  }
  EXPECT_TRUE(std::signbit(from_float16(0x8000)));
  EXPECT_EQ(from_float16(kInfinityBits), INFINITY);
  EXPECT_EQ(to_float16(1e300), kInfinityBits);
  EXPECT_TRUE(std::isnan(from_float16(kInfinityBits + 1)));
  EXPECT_TRUE(std::isnan(from_float16(to_float16(NAN))));
}

// From torch.promote_types, and numpy.promote_types where that refuses. A dash is NumPy's float64.
constexpr const char* kPromotions = R"(
  bool     uint8    int8     uint16   int16    uint32   int32    uint64   int64
  uint8    uint8    int16    uint16   int16    uint32   int32    uint64   int64
  int8     int16    int8     int32    int16    int64    int32    -        int64
  uint16   uint16   int32    uint16   int32    uint32   int32    uint64   int64
  int16    int16    int16    int32    int16    int64    int32    -        int64
  uint32   uint32   int64    uint32   int64    uint32   int64    uint64   int64
  int32    int32    int32    int32    int32    int64    int32    -        int64
  uint64   uint64   -        uint64   -        uint64   -        uint64   -
  int64    int64    int64    int64    int64    int64    int64    -        int64)";

TEST(Promotion, OfIntegersIsPyTorchsOrElseNumPys) {
  std::istringstream table(kPromotions);
  for (int row = 0; row <= static_cast<int>(kInt64); ++row) {
    for (int column = 0; column <= static_cast<int>(kInt64); ++column) {
      const auto a = static_cast<DType>(row);
      const auto b = static_cast<DType>(column);
      std::string name;
      table >> name;
      EXPECT_EQ(can_promote(a, b) ? to_string(promote(a, b)) : "-", name) << row << ", " << column;
    }
  }
  EXPECT_THAT([] { promote(kUInt64, kInt8); },
              ThrowsMessage<TypeError>(AllOf(HasSubstr("uint64 and int8"), HasSubstr("astype"))));
}

TEST(Promotion, PutsTheCategoryFirst) {
  EXPECT_EQ(promote(kInt64, kFloat16), kFloat16);
  EXPECT_EQ(promote(kBFloat16, kUInt64), kBFloat16);
  EXPECT_EQ(promote(kBFloat16, kFloat16), kFloat32);
  EXPECT_EQ(promote(kFloat16, kFloat32), kFloat32);
  EXPECT_EQ(promote(kFloat64, kBFloat16), kFloat64);
}

TEST(Promotion, ANumberWidensOnlyALowerCategory) {
  EXPECT_EQ(number_type(true, kBool), kBool);
  EXPECT_EQ(number_type(int64_t{1}, kBool), kInt64);
  EXPECT_EQ(number_type(int64_t{300}, kUInt8), kUInt8);
  EXPECT_EQ(number_type(0.5, kInt64), kFloat32);
  EXPECT_EQ(number_type(1e300, kFloat16), kFloat16);
  EXPECT_THROW(number_type(std::string("1"), kInt8), TypeError);

  EXPECT_EQ(constant_type(int64_t{255}, kUInt8), kUInt8);
  EXPECT_EQ(constant_type(int64_t{256}, kUInt8), kInt64);
  EXPECT_EQ(constant_type(int64_t{-128}, kInt8), kInt8);
  EXPECT_EQ(constant_type(uint64_t{1} << 63, kInt64), kUInt64);
  EXPECT_TRUE(holds(kInt64, -0x1p63));
  EXPECT_FALSE(holds(kInt64, 0x1p63));
  EXPECT_FALSE(holds(kInt8, 0.5));
}

TEST(Types, AnUnknownNameListsTheKnown) {
  EXPECT_EQ(dtype_named("uint16"), kUInt16);
  EXPECT_EQ(dtype_named("float64"), kFloat64);
  EXPECT_THAT([] { dtype_named("complex64"); },
              ThrowsMessage<TypeError>(AllOf(HasSubstr("complex64"), HasSubstr("bool, uint8"))));
}

template <typename T>
void expect_extremes_kept(DType dtype) {
  const std::vector<T> values = {std::numeric_limits<T>::lowest(), std::numeric_limits<T>::max()};
  const Array array = Array::of<T>({2}, values);
  EXPECT_EQ(array.dtype(), dtype);
  EXPECT_EQ(array.values_as<T>(), values);
  EXPECT_EQ(array.get(1), static_cast<double>(values[1]));
  EXPECT_EQ(Array::from_bytes(dtype, {2}, array.bytes()), array);
}

TEST(Array, HoldsEveryTypeOfCpp) {
  expect_extremes_kept<bool>(kBool);
  expect_extremes_kept<uint8_t>(kUInt8);
  expect_extremes_kept<int8_t>(kInt8);
  expect_extremes_kept<uint16_t>(kUInt16);
  expect_extremes_kept<int16_t>(kInt16);
  expect_extremes_kept<uint32_t>(kUInt32);
  expect_extremes_kept<int32_t>(kInt32);
  expect_extremes_kept<uint64_t>(kUInt64);
  expect_extremes_kept<int64_t>(kInt64);
  expect_extremes_kept<float>(kFloat32);
  expect_extremes_kept<double>(kFloat64);
}

TEST(Array, CastsWrapIntegersAndClampFloats) {
  const Array whole = Array::of<int64_t>({3}, {-1, 300, (int64_t{1} << 53) + 1});
  EXPECT_THAT(whole.values_as<uint64_t>(), ElementsAre(UINT64_MAX, 300, (uint64_t{1} << 53) + 1));
  EXPECT_THAT(whole.values_as<uint8_t>(), ElementsAre(255, 44, 1));
  EXPECT_THAT(whole.cast(kUInt64).values_as<float>(), ElementsAre(0x1p64F, 300, 0x1p53F));
  const Array real = Array::of<double>({4}, {-1.9, 300, NAN, INFINITY});
  EXPECT_THAT(real.values_as<int8_t>(), ElementsAre(-1, 127, 0, 127));
  EXPECT_THAT(real.values_as<uint64_t>(), ElementsAre(0, 300, 0, UINT64_MAX));
}

TEST(Array, FromBytesChecksTheirNumberAndMendsBools) {
  const std::vector<std::byte> bytes = {std::byte{0}, std::byte{7}};
  EXPECT_EQ(Array::from_bytes(kBool, {2}, bytes), Array::of<bool>({2}, {false, true}));
  EXPECT_THAT([&] { Array::from_bytes(kFloat16, {2}, bytes); },
              ThrowsMessage<ValueError>(HasSubstr("float16[2] needs 4 bytes, not 2")));
  EXPECT_THROW(Array::of<int>({3}, {1, 2}), ValueError);
}

}  // namespace
}  // namespace shardwright::internal
