// One file of tokens, in any of the formats that docs/formats.md lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/files.h"

namespace shardwright::internal {

// The files that hold the tokens of `paths`. A Megatron pair may be named by either file, by both,
// or by their common prefix.
std::vector<std::filesystem::path> token_files(const std::vector<std::string>& paths);

// Where a binary file keeps its tokens.
struct TokenEncoding {
  int64_t offset = 0;
  int64_t count = 0;
  int64_t width = 2;  // 1, 2, 4 or 8 bytes.
  bool is_signed = false;
  bool big_endian = false;
  int64_t column_height = 1;  // The number of rows, for a matrix that is stored by columns.
};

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
