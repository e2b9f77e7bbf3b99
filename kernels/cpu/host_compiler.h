// The host's C compiler.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

class HostCompiler {
 public:
  // Runs $SHARDWRIGHT_CC, or else `cc`, to learn its version and this CPU's features. Throws an
  // Error if it cannot be run.
  HostCompiler();

  // The first line of what it says of itself.
  std::string version() const;

  // A shared library of this C source, in the disk cache. Safe to call from several threads.
  std::filesystem::path compile(const std::string& source) const;

 private:
  std::vector<std::string> command_;
  std::string identity_;
};

}  // namespace shardwright::internal
