#include "runtime/checkpoint/manifest.h"

#include <fmt/ranges.h>
#include <google/protobuf/util/field_mask_util.h>
#include <google/protobuf/util/json_util.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/base/boxes.h"
#include "core/io/files.h"
#include "core/io/types_proto.h"
#include "runtime/checkpoint/io.h"

namespace shardwright::internal {
namespace {

constexpr std::string_view kFormat = "shardwright-checkpoint";
constexpr std::string_view kBlankHash = "0000000000000000";
constexpr std::string_view kBeforeIndex = "\",\n \"index\": \"";

std::string hash_text(std::string_view text) { return fmt::format("{:016x}", stored_hash(text)); }

void check_tensor(const proto::Manifest& manifest, const proto::Manifest::Tensor& tensor) {
  const auto require = [&](bool holds, std::string_view problem) {
    if (!holds) throw ValueError(fmt::format("tensor \"{}\" {}", tensor.name(), problem));
  };
  const TensorType type = type_of(tensor);
  require(has_sound_size(type), "has an impossible shape");
  std::vector<Box> boxes;
  for (const auto& piece : tensor.pieces()) {
    require(piece.file() >= 0 && piece.file() < manifest.files_size(), "has a piece in no file");
    const std::string_view fault = fault_in(piece, type, manifest.chunk_bytes());
    require(fault.empty(), fault);
    boxes.push_back(box_of(piece));
  }
  require(is_tiling(boxes, type.shape), "has pieces that overlap or leave a gap");
}

// The first lines of a manifest, up to its hash.
std::string opening(int version) {
  return fmt::format("{{\n \"format\": \"{}\",\n \"version\": {},\n \"hash\": \"", kFormat,
                     version);
}

std::string json_string(const std::string& text) { return nlohmann::json(text).dump(); }

// The lines of the fields that lie between the head and the files.
std::string state_lines(const proto::Manifest& manifest) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  const auto status =
      google::protobuf::util::MessageToJsonString(summary_of(manifest), &text, options);
  if (!status.ok()) throw Error("cannot write the manifest: " + status.ToString());
  auto fields = nlohmann::ordered_json::parse(text);
  for (const char* name : {"format", "version", "hash", "index", "files", "tensors"})
    fields.erase(name);
  text = fields.dump(1);
  return text.substr(2, text.size() - 4);  // Without the lines of the braces.
}

// Protobuf's JSON form has 64-bit integers as strings.
template <typename Numbers>
std::string json_numbers(const Numbers& numbers) {
  return numbers.empty() ? "[]" : fmt::format("[\"{}\"]", fmt::join(numbers, "\", \""));
}

// Appends a JSON array with a line for each item.
template <typename Items, typename Append>
void append_lines(std::string& text, const Items& items, std::string_view indent,
                  const Append& append) {
  text += '[';
  for (int i = 0; i < items.size(); ++i) {
    text += i == 0 ? "\n" : ",\n";
    text += indent;
    append(items[i]);
  }
  text += ']';
}

}  // namespace

bool has_own_hash(std::string text, const std::string& hash) {
  const size_t at = text.find(hash);
  return at != std::string::npos && hash_text(text.replace(at, hash.size(), kBlankHash)) == hash;
}

bool is_plain_name(const std::string& name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string::npos &&
         name.find('\0') == std::string::npos;
}

std::string_view fault_in(const proto::Manifest::Piece& piece, const TensorType& type,
                          int64_t chunk_bytes) {
  if (piece.begin_size() != piece.end_size()) return "has a piece outside it";
  const Box box = box_of(piece);
  if (!lies_within(box, type.shape)) return "has a piece outside it";
  const int64_t bytes = TensorType{type.dtype, shape_of(box)}.bytes();
  if (bytes == 0 || piece.hashes_size() != (bytes - 1) / chunk_bytes + 1)
    return "has a piece with the wrong number of hashes";
  return "";
}

// Protobuf's printer is slow on a million pieces, and would give each a dozen lines.
std::string manifest_text(proto::Manifest& manifest) {
  manifest.set_format(std::string(kFormat));
  manifest.set_version(kCheckpointFormatVersion);
  std::string text = opening(kCheckpointFormatVersion);
  const size_t hash_at = text.size();
  const auto end = std::back_inserter(text);
  fmt::format_to(end, "{}{}{}\",\n{},\n \"files\": ", kBlankHash, kBeforeIndex, manifest.index(),
                 state_lines(manifest));
  append_lines(text, manifest.files(), "  ", [&](const proto::Manifest::File& file) {
    fmt::format_to(end, R"({{"name": {}, "bytes": "{}", "header_hash": "{}"}})",
                   json_string(file.name()), file.bytes(), file.header_hash());
  });
  text += ",\n \"tensors\": ";
  append_lines(text, manifest.tensors(), "  ", [&](const proto::Manifest::Tensor& tensor) {
    fmt::format_to(end, R"({{"name": {}, "dtype": "{}", "shape": {}, "pieces": )",
                   json_string(tensor.name()), proto::DType_Name(tensor.dtype()),
                   json_numbers(tensor.shape()));
    append_lines(text, tensor.pieces(), "   ", [&](const proto::Manifest::Piece& piece) {
      fmt::format_to(end, R"({{"file": {}, "key": {}, "begin": {}, "end": {}, "hashes": {}}})",
                     piece.file(), json_string(piece.key()), json_numbers(piece.begin()),
                     json_numbers(piece.end()), json_numbers(piece.hashes()));
    });
    text += '}';
  });
  text += "\n}\n";
  manifest.set_hash(hash_text(text));
  text.replace(hash_at, kBlankHash.size(), manifest.hash());
  return text;
}

std::optional<ManifestHead> read_head(const std::filesystem::path& path) {
  constexpr int64_t kHeadBytes = 256;
  const StoredFile file(path);
  const std::string text = file.read(0, std::min(kHeadBytes, file.size()));
  for (int version = 1; version <= kCheckpointFormatVersion; ++version) {
    const std::string start = opening(version);
    if (!text.starts_with(start) || text.size() < start.size() + kBlankHash.size()) continue;
    ManifestHead head = {version, text.substr(start.size(), kBlankHash.size()), "", file.size()};
    std::string_view rest = std::string_view(text).substr(start.size() + kBlankHash.size());
    if (version > 1 && rest.starts_with(kBeforeIndex)) {
      rest.remove_prefix(kBeforeIndex.size());
      head.index = rest.substr(0, rest.find('"'));
    }
    return head;
  }
  return std::nullopt;
}

proto::Manifest read_manifest(const std::filesystem::path& path) {
  const StoredFile file(path);
  const std::string text = file.read(0, file.size());
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  // A later version may give the other fields other types, so these two are read alone first.
  proto::FormatHeader header;
  if (!google::protobuf::util::JsonStringToMessage(text, &header, options).ok() ||
      header.format() != kFormat) {
    refuse_file(path, "is damaged, or is not the manifest of a Shardwright checkpoint");
  }
  if (header.version() > kCheckpointFormatVersion) {
    throw LaterFormat(
        fmt::format("\"{}\" has format version {}, and this Shardwright reads versions up to {}",
                    path.string(), header.version(), kCheckpointFormatVersion));
  }
  proto::Manifest manifest;
  if (!google::protobuf::util::JsonStringToMessage(text, &manifest, options).ok()) {
    refuse_file(path, "is damaged: a field has the wrong type");
  }
  try {
    check_manifest(manifest);
  } catch (const ValueError& error) {
    refuse_file(path, fmt::format("is damaged: {}", error.what()));
  }
  if (!has_own_hash(text, manifest.hash()))
    refuse_file(path, "is damaged: it does not match its hash");
  return manifest;
}

void check_manifest(const proto::Manifest& manifest) {
  for (const auto& file : manifest.files()) {
    if (!is_plain_name(file.name())) {
      throw ValueError(
          fmt::format("\"{}\" is not a file in the checkpoint's own folder", file.name()));
    }
  }
  if (!manifest.index().empty() && !is_plain_name(manifest.index()))
    throw ValueError("its index is not a file in the checkpoint's own folder");
  if (manifest.chunk_bytes() < 1) throw ValueError("the chunk size is not positive");
  std::set<std::string_view> names;
  for (const auto& tensor : manifest.tensors()) {
    if (!names.insert(tensor.name()).second)
      throw ValueError(fmt::format("tensor \"{}\" is listed twice", tensor.name()));
    check_tensor(manifest, tensor);
  }
}

proto::Manifest summary_of(const proto::Manifest& manifest) {
  google::protobuf::FieldMask fields;
  const google::protobuf::Descriptor& type = *proto::Manifest::descriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const int number = type.field(i)->number();
    if (number != proto::Manifest::kFilesFieldNumber &&
        number != proto::Manifest::kTensorsFieldNumber)
      fields.add_paths(std::string(type.field(i)->name()));
  }
  proto::Manifest summary;
  google::protobuf::util::FieldMaskUtil::MergeMessageTo(manifest, fields, {}, &summary);
  return summary;
}

TensorType type_of(const proto::Manifest::Tensor& tensor) {
  return {kStoredDTypes.load(tensor.dtype()), load_numbers(tensor.shape())};
}

Box box_of(const proto::Manifest::Piece& piece) {
  Box box;
  for (int d = 0; d < piece.begin_size(); ++d) box.push_back({piece.begin(d), piece.end(d)});
  return box;
}

}  // namespace shardwright::internal
