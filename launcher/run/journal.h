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

  // What cannot be written now goes with a later record, in order. A run of failures is one
  // warning.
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
