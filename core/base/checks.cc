#include "core/base/checks.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"

namespace shardwright::internal {

const std::string& choice_in(const Attrs& attrs, const std::string& name,
                             const std::vector<std::string_view>& choices) {
  const auto& given = attr<std::string>(attrs, name);
  if (std::find(choices.begin(), choices.end(), given) != choices.end()) return given;
  throw ValueError(fmt::format(R"({} must be one of "{}", not "{}")", name,
                               fmt::join(choices, R"(", ")"), given));
}

int64_t checked_count(std::string_view what, int64_t count, int64_t least, int64_t most) {
  if (count >= least && count <= most) return count;
  throw ValueError(fmt::format("{} must be from {} to {}, not {}", what, least, most, count));
}

}  // namespace shardwright::internal
