// One of the options of `load` that is a list of shell patterns.
#pragma once

#include <fmt/format.h>
#include <fnmatch.h>

#include <set>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace shardwright::internal::onnx {

class Patterns {
 public:
  explicit Patterns(const std::vector<std::string>& patterns)
      : patterns_(patterns), unused_(patterns.begin(), patterns.end()) {}

  bool match(const std::string& name) {
    bool found = false;
    for (const std::string& pattern : patterns_) {
      if (pattern != name && fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
      found = true;
      unused_.erase(pattern);
    }
    return found;
  }

  void require_all_used(std::string_view what) const {
    if (unused_.empty()) return;
    throw ValueError(fmt::format("the pattern \"{}\" matches no {}", *unused_.begin(), what));
  }

 private:
  const std::vector<std::string>& patterns_;
  std::set<std::string> unused_;
};

}  // namespace shardwright::internal::onnx
