// The headers of binary token files: NumPy, nanoGPT, llm.c and Megatron.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::internal {

// Where a file keeps its tokens.
struct TokenEncoding {
  int64_t offset = 0;
  int64_t count = 0;
  int64_t width = 1;  // 1, 2, 4 or 8 bytes.
  bool is_signed = false;
  bool big_endian = false;
  int64_t column_height = 1;  // The number of rows, for a matrix that is stored by columns.
};

// The files that hold the tokens of `paths`. A Megatron pair may be named by either file, by both,
// or by their common prefix; prepared data by its folder, or by all the files in it.
std::vector<std::filesystem::path> token_files(const std::vector<std::string>& paths);

// None for a file that is not named or headed as one of the binary formats. A malformed one is a
// ValueError.
std::optional<TokenEncoding> binary_encoding(const std::filesystem::path& path,
                                             std::string_view bytes);

}  // namespace shardwright::internal
