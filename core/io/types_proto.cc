#include "core/io/types_proto.h"

#include <xxhash.h>

#include <algorithm>

namespace shardwright::internal {
namespace {

void store_value(bool value, proto::Attr* to) { to->set_flag(value); }
void store_value(int64_t value, proto::Attr* to) { to->set_integer(value); }
void store_value(uint64_t value, proto::Attr* to) { to->set_large_integer(value); }
void store_value(double value, proto::Attr* to) { to->set_real(value); }
void store_value(DType value, proto::Attr* to) { to->set_dtype(kStoredDTypes.store(value)); }

void store_value(const std::vector<int64_t>& values, proto::Attr* to) {
  store_numbers(values, to->mutable_integers()->mutable_values());
}

void store_value(const std::vector<double>& values, proto::Attr* to) {
  store_numbers(values, to->mutable_reals()->mutable_values());
}

// Protobuf refuses a string that is not UTF-8, and JSON shows bytes in base 64.
void store_value(const std::string& text, proto::Attr* to) {
  if (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; })) {
    to->set_text(text);
  } else {
    to->set_raw_text(text);
  }
}

Attr load_value(const proto::Attr& from) {
  switch (from.value_case()) {
    case proto::Attr::kFlag:
      return from.flag();
    case proto::Attr::kInteger:
      return from.integer();
    case proto::Attr::kReal:
      return from.real();
    case proto::Attr::kText:
      return from.text();
    case proto::Attr::kRawText:
      return from.raw_text();
    case proto::Attr::kIntegers:
      return load_numbers(from.integers().values());
    case proto::Attr::kLargeInteger:
      return from.large_integer();
    case proto::Attr::kReals:
      return load_numbers(from.reals().values());
    case proto::Attr::kDtype:
      return kStoredDTypes.load(from.dtype());
    case proto::Attr::VALUE_NOT_SET:
      break;
  }
  throw ValueError(fmt::format("attribute \"{}\" has no value", from.name()));
}

}  // namespace

void store_attrs(const Attrs& attrs, Messages<proto::Attr>* to) {
  for (const auto& [name, value] : attrs) {
    proto::Attr* attr = to->Add();
    attr->set_name(name);
    std::visit([&](const auto& held) { store_value(held, attr); }, value);
  }
}

Attrs load_attrs(const Messages<proto::Attr>& from) {
  Attrs attrs;
  for (const proto::Attr& attr : from) attrs[attr.name()] = load_value(attr);
  return attrs;
}

uint64_t stored_hash(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace shardwright::internal
