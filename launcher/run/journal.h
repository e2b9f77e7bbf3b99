// A file that grows by a record a step, on a disk that may fill.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/io/files.h"

namespace shardwright::internal {

class Journal {
 public:
  explicit Journal(std::filesystem::path path) : path_(std::move(path)) {}

  // A record that cannot be written now is written with a later one, in order. Consecutive failures
  // give one warning.
  void add(std::string_view record);
  // Whether all that was added is in the file, after one more try.
  bool flush();

 private:
  std::filesystem::path path_;
  FileHandle file_;
  std::string pending_;
  bool warned_ = false;
};

}  // namespace shardwright::internal
