// Files that are read in place, and files that must survive a crash.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace shardwright::internal {

// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  // Anything but a readable, regular file is a ValueError that names it.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

  // Takes the pages read so far out of this process's memory. They come back when next read.
  void release() const;

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

// A new or emptied file. Each failure is an Error that names it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(int64_t offset, std::string_view bytes);
  // Returns once the contents are on the disk.
  void sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// Returns once the names in a folder are on the disk.
void sync_folder(const std::filesystem::path& folder);

// After a crash at any point, `path` is either as it was or holds all of `bytes`.
void write_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace shardwright::internal
