// What a shared library's file says of itself, read without loading it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/files.h"

namespace shardwright::internal {

// A file that is no 64-bit ELF file has nothing to say, and the loader will tell what is wrong.
class SharedObject {
 public:
  explicit SharedObject(const std::filesystem::path& path);

  // The names of the libraries that it links.
  const std::vector<std::string>& needed() const { return needed_; }
  // Its RUNPATH, with $ORIGIN filled in.
  const std::vector<std::filesystem::path>& search_path() const { return search_path_; }
  bool has_symbol(std::string_view name) const;

 private:
  MappedFile file_;
  std::string_view strings_;
  std::vector<std::string> needed_;
  std::vector<std::filesystem::path> search_path_;
};

// The parts of a list such as $PATH, less the empty ones.
std::vector<std::string> split_list(std::string_view list, char separator);

}  // namespace shardwright::internal
