// Reading a checkpoint's files, with damage told apart from a failure that may pass.
//
// What is missing, or is not a file, is damage, and so a ValueError. Any other failure (EIO,
// ESTALE, EACCES, too many open files) says nothing of the checkpoint, and is a plain Error.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "core/io/files.h"

namespace shardwright::internal {

bool is_stored(const std::filesystem::path& path);

// Lists a folder. The set is empty if the folder is missing.
std::set<std::string> stored_names(const std::filesystem::path& folder);

MappedFile map_stored(const std::filesystem::path& path);

// A file that is read in small parts, none of which stays in memory.
class StoredFile {
 public:
  explicit StoredFile(std::filesystem::path path);

  int64_t size() const { return size_; }
  // A byte range that does not lie within the file is damage.
  std::string read(int64_t offset, int64_t bytes) const;

 private:
  std::filesystem::path path_;
  FileHandle file_;
  int64_t size_ = 0;
};

}  // namespace shardwright::internal
