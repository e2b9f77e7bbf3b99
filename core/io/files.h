// Files that are read in place, and files that must survive a crash.
#pragma once

#include <sys/types.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace shardwright::internal {

// Throws the ValueError `"<path>" <problem>`.
[[noreturn]] void refuse_file(const std::filesystem::path& path, std::string_view problem);

// Whether the path exists. A broken link counts.
bool is_there(const std::filesystem::path& path);
// The names in a folder, or none if it cannot be listed.
std::set<std::string> names_in(const std::filesystem::path& folder);
// Renames a file. A failure is an Error.
void move_file(const std::filesystem::path& from, const std::filesystem::path& to);

// 16 hexadecimal digits that nobody can guess.
std::string random_name();

// Owns a file descriptor, unless it is negative.
class FileHandle {
 public:
  explicit FileHandle(int number = -1) : number_(number) {}
  FileHandle(FileHandle&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileHandle& operator=(FileHandle&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileHandle();

  int number() const { return number_; }

 private:
  int number_;
};

// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  // Anything but a readable, regular file is a ValueError that names it.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }

  // Takes the pages around `part` of `bytes()` out of this process's resident memory, which would
  // otherwise grow to the size of the file. They come back when next read.
  void release(std::string_view part) const;

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

// The little-endian number at `offset`, which the caller has checked.
template <typename Number>
Number number_at(std::string_view bytes, int64_t offset) {
  static_assert(std::endian::native == std::endian::little);
  Number number;
  std::memcpy(&number, bytes.data() + offset, sizeof number);
  return number;
}

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// A new or emptied file. Each failure is an Error that names it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, mode_t mode = 0666);

  void write(int64_t offset, std::string_view bytes);
  // Returns once the contents are on the disk.
  void sync();

 private:
  std::filesystem::path path_;
  FileHandle file_;
};

// Returns once the names in a folder are on the disk.
void sync_folder(const std::filesystem::path& folder);

// After a crash at any point, `path` is either as it was or holds all of `bytes`. Of two writers at
// once, one wins whole.
void write_atomically(const std::filesystem::path& path, std::string_view bytes,
                      mode_t mode = 0666);
// Writes `parts` end to end, with the same guarantee.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts,
                      mode_t mode = 0666);

}  // namespace shardwright::internal
