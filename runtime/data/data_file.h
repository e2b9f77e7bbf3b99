// One file of tokens, in any of the formats that docs/formats.md lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "runtime/data/data_formats.h"
#include "runtime/data/data_stamp.h"
#include "runtime/data/prepared.h"

namespace shardwright::internal {

// All that is needed to read a token file. It holds no file descriptor.
struct TokenFile {
  TokenFile() = default;
  // Reads only the headers of a binary file, but all of a text, whose line ends decide how many
  // tokens it has. A file that is missing, empty or malformed is a ValueError. `dtype` is as for
  // `binary_encoding`.
  TokenFile(const std::filesystem::path& path, int64_t vocabulary, const DataPoll& poll = {},
            std::optional<DType> dtype = {});

  int64_t size() const { return encoding.count; }

  // Fills `tokens` from `position` on. A token outside the vocabulary is a ValueError, and so is a
  // file that has changed.
  void read(const OpenFile& opened, int64_t position, std::span<int32_t> tokens) const;
  void read(int64_t position, std::span<int32_t> tokens) const {
    read(OpenFile(file), position, tokens);
  }

  DataFile file;
  int64_t vocab = 0;
  TokenEncoding encoding;
  // For text with CRLF line ends: the number of tokens before each block of the file.
  std::vector<int64_t> block_starts;
  std::optional<PreparedColumn> documents;  // Set for prepared data.
  std::optional<PreparedColumn> trained;    // The loss mask, for prepared conversations.
};

}  // namespace shardwright::internal
