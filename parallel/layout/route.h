// One rank's part in a transfer: which bytes it packs, hands to the communicator, and unpacks.
#pragma once

#include <vector>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The memory that a route touches, as the buffer numbers of its views.
enum Area : uint8_t { kSourceArea, kResultArea, kStagingArea };

struct Stretch {
  Area area = kSourceArea;
  int64_t offset = 0;  // In bytes, as the size is.
  int64_t bytes = 0;
  int peer = -1;  // A rank of the job, for a message.
};

struct Route {
  std::vector<Call> before;  // Copies to make before the start, and after the wait.
  std::vector<Call> after;
  // A named collective has one of each. Otherwise they are messages, and there may be none.
  std::vector<Stretch> sends;
  std::vector<Stretch> receives;
  int64_t count = 0;  // Of a named collective: elements for each member, padding included.
  int64_t staging_bytes = 0;
};

// Whether the communicator has a collective of this kind.
bool is_named(TransferKind kind);

// Every kind comes from intersecting the shards of the two layouts.
Route route_of(const Transfer& transfer, int stage_ranks, int stage, Holder holder);

// The most staging memory that any rank of the stage needs.
int64_t most_staging_bytes(const Transfer& transfer, int stage_ranks, int stage, int micro_batches);

}  // namespace shardwright::internal
