// The part of a dimension that some loops reach, in terms of the loops around them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/expr/term_pool.h"

namespace shardwright::internal::te {

struct Window {
  int start = 0;  // A term.
  int64_t size = 1;
};

// The least window that it can find within `whole`, which holds each of `subscripts`, once clamped
// to `whole`, for all values of the variables that are not `fixed`.
Window window_of(TermPool& pool, const std::vector<int>& subscripts, Interval whole,
                 const std::function<bool(int64_t variable)>& fixed);

}  // namespace shardwright::internal::te
