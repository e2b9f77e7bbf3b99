// One file of tokens, in any of the formats that docs/formats.md lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "core/files.h"
#include "runtime/data_formats.h"

namespace shardwright::internal {

// The vocabulary of a model that does not show one.
constexpr int64_t kAnyVocab = INT32_MAX;

class TokenFile {
 public:
  // A file that is missing, empty or malformed is a ValueError.
  TokenFile(std::filesystem::path path, int64_t vocab);

  int64_t size() const { return encoding_.count; }

  // Fills `tokens` from `position` on. A token outside the vocabulary is a ValueError.
  void read(int64_t position, std::span<int32_t> tokens) const;

 private:
  void index_text();
  void read_text(int64_t position, std::span<int32_t> tokens) const;
  template <typename Integer>
  void read_integers(int64_t position, std::span<int32_t> tokens) const;

  std::filesystem::path path_;
  int64_t vocab_;
  MappedFile file_;
  TokenEncoding encoding_;
  // For text with CRLF line ends: the number of tokens before each block of the file.
  std::vector<int64_t> block_starts_;
};

}  // namespace shardwright::internal
