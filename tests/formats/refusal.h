#pragma once

#include <gmock/gmock.h>

#include "core/base/error.h"

namespace shardwright::internal {

// Matches a function that throws a `Failure` whose message has each of `words`.
template <typename Failure = ValueError, typename... Words>
auto refuses(const Words&... words) {
  return testing::ThrowsMessage<Failure>(testing::AllOf(testing::HasSubstr(words)...));
}

}  // namespace shardwright::internal
