#include "core/io/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/base/boxes.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
// A header is its length, its entries with a comma after each, and one more character for braces.
constexpr int64_t kFrameBytes = kLengthBytes + 1;

constexpr std::array<std::pair<DType, std::string_view>, 13> kTypeNames = {{
    {DType::kBool, "BOOL"},
    {DType::kUInt8, "U8"},
    {DType::kInt8, "I8"},
    {DType::kUInt16, "U16"},
    {DType::kInt16, "I16"},
    {DType::kUInt32, "U32"},
    {DType::kInt32, "I32"},
    {DType::kUInt64, "U64"},
    {DType::kInt64, "I64"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kFloat32, "F32"},
    {DType::kFloat64, "F64"},
}};

std::string entry_text(const std::string& key, const Array& array, int64_t offset) {
  const auto type =
      std::ranges::find_if(kTypeNames, [&](const auto& row) { return row.first == array.dtype(); });
  try {
    return fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}},)",
                       nlohmann::json(key).dump(), type->second, fmt::join(array.shape(), ","),
                       offset, offset + array.bytes().size());
  } catch (const nlohmann::json::exception&) {
    throw ValueError(
        fmt::format("the tensor \"{}\" cannot be saved, as its name is not UTF-8", key));
  }
}

SafetensorsFile::Entry parse_entry(const std::filesystem::path& path, const std::string& key,
                                   const nlohmann::json& entry, std::string_view data) {
  const auto name = entry.at("dtype").get<std::string>();
  const auto row =
      std::ranges::find_if(kTypeNames, [&](const auto& row) { return row.second == name; });
  if (row == kTypeNames.end())
    refuse_file(path, fmt::format("holds \"{}\" in the unsupported type {}", key, name));
  const TensorType type = {row->first, entry.at("shape").get<Shape>()};
  const auto [begin, end] = entry.at("data_offsets").get<std::array<int64_t, 2>>();
  if (!has_sound_size(type) || !lies_within({{begin, end}}, {std::ssize(data)}) ||
      end - begin != type.bytes()) {
    refuse_file(path, fmt::format("is truncated or damaged: it has no room for \"{}\"", key));
  }
  return {type, data.substr(begin, end - begin)};
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, int64_t header_bytes,
                                     std::string_view metadata)
    : file_(path),
      header_bytes_((header_bytes + kLengthBytes - 1) / kLengthBytes * kLengthBytes),
      entries_(metadata.empty() ? "" : fmt::format(R"("__metadata__":{},)", metadata)) {}

int64_t SafetensorsWriter::header_bytes_for(const std::string& key, const Array& array) {
  return kFrameBytes + std::ssize(entry_text(key, array, 0));
}

bool SafetensorsWriter::try_add(const std::string& key, const Array& array) {
  const std::string entry = entry_text(key, array, data_bytes_);
  if (kFrameBytes + std::ssize(entries_) + std::ssize(entry) > header_bytes_ ||
      data_bytes_ % size_of(array.dtype()) != 0) {
    return false;
  }
  file_.write(bytes(), as_text(array.bytes()));
  entries_ += entry;
  // A slow disk then shows its progress as tensors are added, and not in one long wait at the end.
  constexpr int64_t kSyncBytes = int64_t{256} << 20;
  const int64_t before = data_bytes_;
  data_bytes_ += std::ssize(array.bytes());
  if (data_bytes_ / kSyncBytes > before / kSyncBytes) file_.sync();
  return true;
}

std::string SafetensorsWriter::finish() {
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(header_bytes_ - kLengthBytes);
  std::string header(length.begin(), length.end());
  header += "{" + entries_.substr(0, entries_.size() - 1) + "}";
  header.resize(header_bytes_, ' ');
  file_.write(0, header);
  file_.sync();
  return header;
}

std::string_view SafetensorsFile::header_of(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  if (bytes.size() < kLengthBytes) return {};
  const auto length = number_at<uint64_t>(bytes, 0);
  if (length > kMaxHeaderBytes || length > bytes.size() - kLengthBytes) return {};
  return bytes.substr(0, kLengthBytes + length);
}

SafetensorsFile::SafetensorsFile(MappedFile file, const std::filesystem::path& path)
    : file_(std::move(file)) {
  const std::string_view header = header_of(file_);
  if (header.empty()) refuse_file(path, "is truncated, or is not a safetensors file");
  try {
    const auto json = nlohmann::json::parse(header.substr(kLengthBytes));
    for (const auto& [key, entry] : json.get_ref<const nlohmann::json::object_t&>()) {
      if (key != "__metadata__")
        entries_[key] = parse_entry(path, key, entry, file_.bytes().substr(header.size()));
    }
  } catch (const nlohmann::json::exception& error) {
    refuse_file(path, fmt::format("has a damaged header: {}", error.what()));
  }
}

}  // namespace shardwright::internal
