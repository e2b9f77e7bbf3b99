// The headers of binary token files: NumPy, nanoGPT, llm.c and Megatron.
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

// The vocabulary size that is assumed for a model whose graph does not reveal one.
constexpr int64_t kAnyVocab = INT32_MAX;

// Where a file keeps its tokens.
struct TokenEncoding {
  int64_t offset = 0;
  int64_t count = 0;
  int64_t width = 1;  // 1, 2, 4 or 8 bytes.
  bool is_signed = false;
  bool big_endian = false;
  int64_t column_height = 1;      // The number of rows, for a matrix that is stored by columns.
  std::optional<DataFile> index;  // Megatron's .idx file, which workers do not need.
};

// The files that hold the tokens of `paths`. A Megatron pair may be named by either file, by both,
// or by their common prefix; prepared data by its folder, or by all the files in it.
std::vector<std::filesystem::path> token_files(const std::vector<std::string>& paths);

// Returns nothing unless the file's name or header is that of a binary format. A malformed file is
// a ValueError. Of a Megatron index, this reads only the two ends. `dtype` is that of a .bin file
// with no header or index. Without one, such a file has 16-bit tokens, or is refused if that is in
// doubt.
std::optional<TokenEncoding> binary_encoding(const OpenFile& file, int64_t vocab,
                                             std::optional<DType> dtype);

// Returns nothing for an empty name. A name that is not an integer type's is a ValueError.
std::optional<DType> token_dtype_named(const std::string& name);

// Reads all of a Megatron index. A sequence that does not follow the one before is a ValueError.
void validate_index(const DataFile& index, const DataPoll& poll);

}  // namespace shardwright::internal
