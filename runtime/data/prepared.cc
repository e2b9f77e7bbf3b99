#include "runtime/data/prepared.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/io/running_hash.h"
#include "runtime/data/npy.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;
constexpr int64_t kMostManifestBytes = 1 << 22;
constexpr int64_t kBlockDocuments = 512;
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
  const DataFile file = find_data_file(path);
  if (file.size > kMostManifestBytes) refuse_file(path, "is past the limit of 4 MiB");
  try {
    const nlohmann::json manifest = nlohmann::json::parse(OpenFile(file).read(0, file.size));
    if (const int64_t version = manifest.at("version"); version < 1 || version > kVersion) {
      refuse_file(path,
                  fmt::format("has format version {}, and this Shardwright reads versions up to {}",
                              version, kVersion));
    }
    const nlohmann::json& tokenizer = manifest.at("tokenizer");
    tokenizer_ = {tokenizer.at("name"), tokenizer.at("size"), tokenizer.at("hash")};
    tokens_ = manifest.at("tokens");
    token_type_ = manifest.at("dtype");
    documents_ = manifest.at("documents");
    is_chat_ = manifest.at("chat");
  } catch (const nlohmann::json::exception& error) {
    refuse_file(path, fmt::format("is damaged: {:.200}", error.what()));
  }
}

void Prepared::check_tokens() const { find(kTokens, token_type_, tokens_); }

PreparedColumn Prepared::find_documents() const { return find(kDocuments, "<i8", documents_); }

std::optional<PreparedColumn> Prepared::find_trained() const {
  return is_chat_ ? std::optional(find(kTrained, "|b1", tokens_)) : std::nullopt;
}

PreparedColumn Prepared::find(const char* name, std::string_view type, int64_t count) const {
  const DataFile file = find_data_file(folder_ / name);
  const NpyHeader header = read_npy_header(OpenFile(file));
  if (count < 1 || header.type_text != type || header.shape != Shape{count} || !header.dtype ||
      (file.size - header.offset) / size_of(*header.dtype) != count) {
    refuse_file(file.path,
                fmt::format("is truncated or damaged: {} says {} elements of type '{:.8}'",
                            kManifest, count, type));
  }
  return {file, header.offset, count};
}

DocumentIndex::DocumentIndex(const PreparedColumn& starts, int64_t tokens)
    : column_(starts), file_(starts.file), tokens_(tokens) {}

int64_t DocumentIndex::blocks() const { return (column_.count - 1) / kBlockDocuments + 1; }

int64_t DocumentIndex::start_of(int64_t block) const {
  return number_at<int64_t>(file_.read(column_.offset + block * kBlockDocuments * 8, 8), 0);
}

void DocumentIndex::load(int64_t block) {
  const int64_t first = block * kBlockDocuments;
  block_ = -1;
  starts_.resize(std::min(kBlockDocuments + 1, column_.count - first));
  file_.read(column_.offset + first * 8, std::as_writable_bytes(std::span(starts_)));
  if (block == blocks() - 1) starts_.push_back(tokens_);
  for (int64_t i = 0; i + 1 < std::ssize(starts_); ++i) {
    if ((first + i == 0 ? starts_[i] != 0 : starts_[i] <= 0) || starts_[i] >= starts_[i + 1] ||
        starts_[i + 1] > tokens_)
      refuse_file(file_.path(), fmt::format("is damaged at document {}", first + i));
  }
  block_ = block;
}

Range DocumentIndex::document_at(int64_t position) {
  const auto is_loaded = [&] {
    return block_ >= 0 && starts_.front() <= position && position < starts_.back();
  };
  // A walk through the corpus needs the next block, and no search.
  if (block_ >= 0 && position >= starts_.back() &&
      position - starts_.back() < starts_.back() - starts_.front())
    load(block_ + 1);
  if (!is_loaded()) {
    // The block that this finds holds `position` even if other blocks are damaged.
    int64_t low = 0;
    for (int64_t high = blocks(); high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (start_of(middle) <= position ? low : high) = middle;
    }
    load(low);
  }
  const auto end = std::ranges::upper_bound(starts_, position);
  return {*(end - 1), *end};
}

uint64_t DocumentIndex::validate(const DataPoll& poll) {
  RunningHash hash;
  for (int64_t block = 0; block < blocks(); ++block) {
    if (poll) poll();
    load(block);
    hash.add(as_text(std::as_bytes(std::span(starts_).first(starts_.size() - 1))));
  }
  return hash.value();
}

}  // namespace shardwright::internal
