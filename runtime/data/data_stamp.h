// Files of training data, which are read only for as long as they are what the launcher found.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/io/files.h"

namespace shardwright::internal {

// A callback that long work calls often, unless it is empty. It may throw to cancel that work.
using DataPoll = std::function<void()>;

// Data of fewer bytes than this, over all its files, is checked and hashed whole.
constexpr int64_t kLargeDataBytes = int64_t{100} << 20;

// A file's name and identity. Every host of a shared file system sees the same size and times.
struct DataFile {
  static constexpr int64_t kNotHashed = 0;
  static constexpr int64_t kHashedWhole = -1;

  std::string path;
  int64_t size = 0;
  int64_t modified = 0;  // Its mtime, in nanoseconds.
  int64_t changed = 0;   // Its ctime, which a rename moves too, and which no program can set.
  uint64_t hash = 0;
  int64_t sampled_blocks = kNotHashed;  // How many evenly spaced blocks the hash covers.

  // Evidence for a resume, which workers do not get.
  uint64_t inode = 0;
  bool was_written = false;  // Whether its times look set by a write, and not by `touch`.

  // A hash of other times at which this process has shown the contents to be the same.
  mutable uint64_t verified_times = 0;
};

// The file as it is now, with no hash. Anything but a regular file is a ValueError that names it.
DataFile find_data_file(const std::filesystem::path& path);

// Gives a hash to each of a dataset's files, and returns whether they are small enough in all to
// have been read whole. Otherwise 16 MiB are read, or 8 KiB of each file where that is more.
bool hash_data_files(const std::vector<DataFile*>& files, const DataPoll& poll);

// A data file that is open for reading. Open it anew for each batch. Opening by name is what
// notices a file that was replaced or removed, and it makes an NFS client ask the server for the
// size and times. Files are not mapped, since reading a mapping past the end of a truncated file
// kills the process.
class OpenFile {
 public:
  // `file` outlives this object.
  explicit OpenFile(const DataFile& file);

  const std::string& path() const { return file_->path; }
  int64_t size() const { return file_->size; }

  // The bytes lie within `size()`. If the file has changed, this throws a ValueError that says so.
  void read(int64_t offset, std::span<std::byte> bytes) const;
  // At most `count` bytes; fewer at the end of the file.
  std::string read(int64_t offset, int64_t count) const;

  // Hashes the blocks that a `DataFile::sampled_blocks` stands for, as they are now.
  uint64_t hash(int64_t sampled_blocks, const DataPoll& poll = {}) const;
  // Throws a ValueError if the file has changed. Returns false if the file has new times but proves
  // to be the same.
  bool confirm() const;

 private:
  void read_unconfirmed(int64_t offset, std::span<std::byte> bytes) const;

  const DataFile* file_;
  FileHandle handle_;
};

}  // namespace shardwright::internal
