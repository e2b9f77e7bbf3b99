// The exit statuses of a job's processes.
#pragma once

namespace shardwright::internal {

constexpr int kExitDone = 0;
constexpr int kExitFailed = 1;
constexpr int kExitBadInput = 2;
constexpr int kExitStopped = 75;  // Early, with a checkpoint. EX_TEMPFAIL, so schedulers retry.

}  // namespace shardwright::internal
