#include "runtime/prepared.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/npy.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;
constexpr size_t kMostManifestBytes = 1 << 16;
constexpr const char* kManifest = "prepared.json";
constexpr const char* kTokens = "tokens.npy";
constexpr const char* kDocuments = "documents.npy";
constexpr const char* kTrained = "trained.npy";

}  // namespace

std::optional<fs::path> prepared_tokens(const fs::path& path) {
  if (is_there(path / kManifest)) return path / kTokens;
  const fs::path name = path.filename();
  const bool is_part =
      name == kManifest || name == kTokens || name == kDocuments || name == kTrained;
  if (is_part && is_there(path.parent_path() / kManifest)) return path.parent_path() / kTokens;
  return std::nullopt;
}

Prepared::Prepared(fs::path folder) : folder_(std::move(folder)) {
  const fs::path path = folder_ / kManifest;
  const MappedFile file(path);
  if (file.bytes().size() > kMostManifestBytes) refuse_file(path, "is past the limit of 64 KiB");
  try {
    const nlohmann::json manifest = nlohmann::json::parse(file.bytes());
    if (const int64_t version = manifest.at("version"); version < 1 || version > kVersion) {
      refuse_file(path,
                  fmt::format("has format version {}, and this Shardwright reads versions up to {}",
                              version, kVersion));
    }
    const nlohmann::json& tokenizer = manifest.at("tokenizer");
    tokenizer_ = {tokenizer.at("name"), tokenizer.at("size"), tokenizer.at("hash")};
    tokens_ = manifest.at("tokens");
    open(kTokens, manifest.at("dtype").get<std::string>(), tokens_);
    starts_ = open(kDocuments, "<i8", manifest.at("documents"));
    if (manifest.at("chat")) trained_ = open(kTrained, "|b1", tokens_);
  } catch (const nlohmann::json::exception& error) {
    refuse_file(path, fmt::format("is damaged: {:.200}", error.what()));
  }
}

Prepared::Column Prepared::open(const char* name, std::string_view type, int64_t count) const {
  const fs::path path = folder_ / name;
  const MappedFile file(path);
  const NpyHeader header = read_npy_header(path, file.bytes());
  const std::string_view bytes = file.bytes().substr(header.offset);
  if (count < 1 || header.type_text != type || header.shape != Shape{count} || !header.dtype ||
      std::ssize(bytes) / size_of(*header.dtype) != count) {
    refuse_file(path, fmt::format("is truncated or damaged: {} says {} elements of type '{:.8}'",
                                  kManifest, count, type));
  }
  return {file, bytes};
}

int64_t Prepared::start_of(int64_t document) const {
  return document == documents() ? tokens_ : number_at<int64_t>(starts_.bytes, document * 8);
}

// The result holds `position` even if the file is damaged.
Document Prepared::document_at(int64_t position) const {
  int64_t low = 0;
  for (int64_t high = documents(); high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (start_of(middle) <= position ? low : high) = middle;
  }
  Document found{std::clamp<int64_t>(start_of(low), 0, position),
                 std::clamp(start_of(low + 1), position + 1, tokens_)};
  if (trained_) found.trained = trained_->bytes.substr(found.begin, found.end - found.begin);
  return found;
}

uint64_t Prepared::validate() const {
  for (int64_t document = 0; document < documents(); ++document) {
    if (start_of(0) != 0 || start_of(document) >= start_of(document + 1))
      refuse_file(folder_ / kDocuments, fmt::format("is damaged at document {}", document));
  }
  uint64_t hash = XXH3_64bits(starts_.bytes.data(), starts_.bytes.size());
  if (trained_) hash = XXH3_64bits_withSeed(trained_->bytes.data(), trained_->bytes.size(), hash);
  release();
  return hash;
}

void Prepared::release() const {
  for (const Column& column : {starts_, trained_.value_or(Column())}) {
    if (column.file) column.file->release(column.bytes);
  }
}

}  // namespace shardwright::internal
