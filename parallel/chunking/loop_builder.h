// Makes the loop that computes some of the sinks of a head's logits.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "parallel/chunking/ignored_rows.h"
#include "parallel/chunking/logits.h"

namespace shardwright::internal {

// A loop that has yet to take the place of its members in the graph.
struct BuiltLoop {
  SpmdNode node;  // Its operands are the graph's values.
  std::set<int> members;
  // The outputs that are summed in float32, and must be rounded to their own type afterwards.
  std::vector<size_t> widened;
};

struct LoopRequest {
  std::set<int> sinks;
  int64_t chunk_rows = 0;
  int64_t chunks = 0;
  std::optional<IgnoredRows> ignored = std::nullopt;
  std::vector<int> read_later = {};  // The inputs of a second loop, which may share members.
};

// The loop's members are the sinks, the nodes that make the wide values that those read, and the
// small nodes on any path from one member to another. There is none if one of those small nodes is
// not row-wise, as when a gradient depends on a sum over the rows. There is none either if what
// follows from the loop cannot wait for the task of its last member.
std::optional<BuiltLoop> build_loop(const SpmdGraph& spmd, const SpmdReaders& readers,
                                    const Logits& logits, const LoopRequest& request);

}  // namespace shardwright::internal
