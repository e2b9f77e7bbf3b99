// The folder that `shardwright prepare` writes. docs/formats.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/files.h"

namespace shardwright::internal {

// Its file of tokens, if `path` is such a folder or one of its files.
std::optional<std::filesystem::path> prepared_tokens(const std::filesystem::path& path);

struct Document {
  int64_t begin = 0;
  int64_t end = 0;
  std::string_view trained = {};  // A byte for each token, 0 if it is no target. Empty if all are.
};

class Prepared {
 public:
  // Whatever is missing, damaged or of a later release is a ValueError.
  explicit Prepared(std::filesystem::path folder);

  struct Tokenizer {
    std::string name;
    int64_t size = 0;
    std::string hash;  // Of its vocabulary.
  };

  const std::filesystem::path& folder() const { return folder_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  int64_t tokens() const { return tokens_; }
  int64_t documents() const { return std::ssize(starts_.bytes) / 8; }
  bool is_chat() const { return trained_.has_value(); }

  // The one that holds a token.
  Document document_at(int64_t position) const;

  // Reads all but the tokens, and returns its hash. Documents out of order are a ValueError.
  uint64_t validate() const;
  // Takes what has been read out of this process's resident memory.
  void release() const;

 private:
  struct Column {
    std::optional<MappedFile> file;
    std::string_view bytes;
  };
  Column open(const char* name, std::string_view type, int64_t count) const;
  int64_t start_of(int64_t document) const;

  std::filesystem::path folder_;
  Tokenizer tokenizer_;
  int64_t tokens_ = 0;
  Column starts_;
  std::optional<Column> trained_;
};

}  // namespace shardwright::internal
