// What a pass records of a node that it could not run in the fast way. The plan's slow paths are
// made of these; see parallel/explain/slow_paths.h.
#pragma once

#include <optional>
#include <string>

#include "core/device/call.h"

namespace shardwright::internal {

struct SlowNode {
  std::string kind;    // As SlowPath::kind.
  std::string node;    // The name of the user's node.
  std::string why;     // A clause about the node, as in "it runs a block of queries at a time".
  std::string remedy;  // One or more sentences.
  int64_t extra_bytes = 0;  // On one rank, for one micro-batch.
  // The call that would do the node's work on the fast path. The node's real calls are timed
  // against it.
  std::optional<Call> fast = std::nullopt;
};

}  // namespace shardwright::internal
