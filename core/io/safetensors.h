// The safetensors format: a JSON header, and then each tensor's bytes, with no gap.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "core/base/array.h"
#include "core/io/files.h"

namespace shardwright::internal {

// Writes tensors as they come, behind a header of a fixed size that it fills in last.
class SafetensorsWriter {
 public:
  // `metadata` is a JSON object of strings.
  SafetensorsWriter(const std::filesystem::path& path, int64_t header_bytes,
                    std::string_view metadata = "");

  // The size of a header that holds just this tensor.
  static int64_t header_bytes_for(const std::string& key, const Array& array);

  // Returns false, and writes nothing, if the header is full or the tensor would be misaligned.
  bool try_add(const std::string& key, const Array& array);

  // Returns the header, once the whole file is on the disk.
  std::string finish();

  int64_t bytes() const { return header_bytes_ + data_bytes_; }

 private:
  OutputFile file_;
  int64_t header_bytes_;
  int64_t data_bytes_ = 0;
  std::string entries_;
};

class SafetensorsFile {
 public:
  struct Entry {
    TensorType type;
    std::string_view bytes;
  };

  // A file that is truncated or malformed is a ValueError.
  explicit SafetensorsFile(MappedFile file, const std::filesystem::path& path);

  // Everything before the first tensor, or nothing if the file is too short for that.
  static std::string_view header_of(const MappedFile& file);

  const MappedFile& file() const { return file_; }
  const std::map<std::string, Entry, std::less<>>& entries() const { return entries_; }

 private:
  MappedFile file_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace shardwright::internal
