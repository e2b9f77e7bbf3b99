// Checks of settings. They need no op, so a device's module can use them without linking any.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// A string attribute, or a ValueError unless it is one of `choices`.
const std::string& choice_in(const Attrs& attrs, const std::string& name,
                             const std::vector<std::string_view>& choices);
// A size or a count, or a ValueError unless it is from `least` to `most`.
int64_t checked_count(std::string_view what, int64_t count, int64_t least,
                      int64_t most = int64_t{1} << 48);

}  // namespace shardwright::internal
