// Core types to and from their messages, for the stored formats that share them.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "core/base/error.h"
#include "core/base/types.h"
#include "proto/types.pb.h"

namespace shardwright::internal {

template <typename Message>
using Messages = google::protobuf::RepeatedPtrField<Message>;

// Pairs each value of an enum with its stored number, so that the enum may be reordered freely.
template <typename Enum, typename Stored, size_t kSize>
struct EnumTable {
  Stored store(Enum value) const {
    for (const auto& [ours, stored] : rows) {
      if (ours == value) return stored;
    }
    throw ValueError(fmt::format("{} {} has no stored number", what, static_cast<int>(value)));
  }

  // An unknown number is a ValueError.
  Enum load(Stored value) const {
    for (const auto& [ours, stored] : rows) {
      if (stored == value) return ours;
    }
    throw ValueError(fmt::format("{} is not a known {}", static_cast<int>(value), what));
  }

  std::string_view what;
  std::array<std::pair<Enum, Stored>, kSize> rows;
};

template <typename Enum, typename Stored, size_t kSize>
constexpr EnumTable<Enum, Stored, kSize> enum_table(std::string_view what,
                                                    const std::pair<Enum, Stored> (&rows)[kSize]) {
  return {what, std::to_array(rows)};
}

inline constexpr auto kStoredDTypes =
    enum_table<DType, proto::DType>("element type", {{DType::kBool, proto::DTYPE_BOOL},
                                                     {DType::kUInt8, proto::DTYPE_UINT8},
                                                     {DType::kInt8, proto::DTYPE_INT8},
                                                     {DType::kUInt16, proto::DTYPE_UINT16},
                                                     {DType::kInt16, proto::DTYPE_INT16},
                                                     {DType::kUInt32, proto::DTYPE_UINT32},
                                                     {DType::kInt32, proto::DTYPE_INT32},
                                                     {DType::kUInt64, proto::DTYPE_UINT64},
                                                     {DType::kInt64, proto::DTYPE_INT64},
                                                     {DType::kFloat16, proto::DTYPE_FLOAT16},
                                                     {DType::kBFloat16, proto::DTYPE_BFLOAT16},
                                                     {DType::kFloat32, proto::DTYPE_FLOAT32},
                                                     {DType::kFloat64, proto::DTYPE_FLOAT64}});

template <typename List, typename Number>
void store_numbers(const List& values, google::protobuf::RepeatedField<Number>* to) {
  to->Add(values.begin(), values.end());
}

template <typename Number>
std::vector<Number> load_numbers(const google::protobuf::RepeatedField<Number>& from) {
  return {from.begin(), from.end()};
}

void store_attrs(const Attrs& attrs, Messages<proto::Attr>* to);
// An attribute with no value is a ValueError.
Attrs load_attrs(const Messages<proto::Attr>& from);

// The hash of every stored format: XXH3, 64 bits.
uint64_t stored_hash(std::string_view bytes);

}  // namespace shardwright::internal
