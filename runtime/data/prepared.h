// The folder that `shardwright prepare` writes. docs/formats.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/types.h"
#include "runtime/data/data_stamp.h"

namespace shardwright::internal {

// Returns the file of tokens, if `path` is a prepared folder or one of its files.
std::optional<std::filesystem::path> prepared_tokens(const std::filesystem::path& path);

// One of the folder's arrays.
struct PreparedColumn {
  DataFile file;
  int64_t offset = 0;  // The byte offset of the first element.
  int64_t count = 0;
};

// The folder's manifest. Whatever is missing, damaged or of a later release is a ValueError.
class Prepared {
 public:
  explicit Prepared(std::filesystem::path folder);

  struct Tokenizer {
    std::string name;
    int64_t size = 0;
    std::string hash;  // The hash of its vocabulary.
  };

  const std::filesystem::path& folder() const { return folder_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  int64_t tokens() const { return tokens_; }
  int64_t documents() const { return documents_; }
  bool is_chat() const { return is_chat_; }

  // Each of the next three checks an array's header and size against the manifest.
  void check_tokens() const;
  PreparedColumn find_documents() const;
  // Finds the loss mask, which has a 0 byte for each token that is no target. There is none if all
  // are targets.
  std::optional<PreparedColumn> find_trained() const;

 private:
  PreparedColumn find(const char* name, std::string_view type, int64_t count) const;

  std::filesystem::path folder_;
  Tokenizer tokenizer_;
  std::string token_type_;
  int64_t tokens_ = 0;
  int64_t documents_ = 0;
  bool is_chat_ = false;
};

// Finds documents in a folder's list of where they start, which it reads a block at a time. A block
// whose documents are out of order is a ValueError.
class DocumentIndex {
 public:
  // `starts` outlives this object.
  DocumentIndex(const PreparedColumn& starts, int64_t tokens);

  // Returns the document that holds the token at `position`.
  Range document_at(int64_t position);
  // Reads and checks the starts of all the documents, and returns their hash.
  uint64_t validate(const DataPoll& poll);

 private:
  int64_t blocks() const;
  int64_t start_of(int64_t block) const;
  void load(int64_t block);

  const PreparedColumn& column_;
  OpenFile file_;
  int64_t tokens_;
  int64_t block_ = -1;
  std::vector<int64_t> starts_;  // Where the block's documents start, and where its last one ends.
};

}  // namespace shardwright::internal
