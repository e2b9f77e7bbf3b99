// Validation and host-side reduction, which all the transports share.
#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"

namespace shardwright::internal {

using Groups = std::vector<std::vector<int>>;

// Throws a ValueError unless each group is ascending, within the job, and has `rank` in it.
void check_groups(const Groups& groups, int rank, int size);

// Throws a ValueError unless `rank`, which connected with `groups`, may start the collective.
void check_collective(const Collective& collective, const Groups& groups, int rank, int size);

// Throws a ValueError unless `ticket` is one of the first `started`, which count from 1.
void check_ticket(int64_t ticket, int64_t started);

// Returns the position of a rank in its group.
int position_in(const std::vector<int>& group, int rank);

// Describes a collective for an error, as in "all-reduce (sum) of 6 float32 in group 0".
std::string describe(const Collective& collective);

// into[i] = from[i] combined with into[i], in host memory. NaN wins, and a sum of bools is "or".
void fold(DType dtype, Combiner combiner, const std::byte* from, std::byte* into, int64_t count);

}  // namespace shardwright::internal
