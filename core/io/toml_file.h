// Reading a TOML file within limits.
#pragma once

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/io/files.h"

namespace shardwright::internal {

// A mistake is a ValueError that names the file and the line. `use` says what the file is for.
inline toml::table read_toml(const std::filesystem::path& path, std::string_view use) {
  constexpr size_t kMostBytes = 16 << 20;
  // The parser limits the nesting of values, but not that of dotted keys.
  constexpr int kMostDots = 1000;
  const MappedFile file(path);
  const std::string_view text = file.bytes();
  if (text.size() > kMostBytes)
    refuse_file(path, fmt::format("is over 16 MiB, the most for {}", use));
  int number = 0;
  for (const auto line : absl::StrSplit(absl::string_view(text.data(), text.size()), '\n')) {
    ++number;
    if (std::ranges::count(line, '.') <= kMostDots) continue;
    throw ValueError(fmt::format("{}:{}: a line has at most {} dots. Break a long list into lines.",
                                 path.string(), number, kMostDots));
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw ValueError(
        fmt::format("{}:{}: {}", path.string(), error.source().begin.line, error.description()));
  }
}

}  // namespace shardwright::internal
