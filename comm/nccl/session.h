// Creates and destroys one rank's NCCL communicators, and aborts them from any thread.
#pragma once

#include <nccl.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "core/base/backoff.h"

namespace shardwright::internal {

// Throws unless `result` is success or "in progress".
void check(ncclResult_t result);

// All the communicators are non-blocking, since only those are safe to abort. So no call into NCCL
// waits for a peer, and an abort that takes the same lock is never held up by one. Any failure
// aborts them all, which ends their kernels, and every later call throws it again.
class NcclSession {
 public:
  // The communicator of the whole job.
  static constexpr int kWorld = 0;

  // Begins to join the job. `run(kWorld, ...)` waits until that is done.
  NcclSession(const ncclUniqueId& id, int rank, int size, int ordinal);
  // Flushes what was sent, if that takes at most ten seconds and nothing has failed.
  ~NcclSession();

  // Splits the world communicator, and returns the number of the new one, which holds the ranks of
  // this colour. Every rank must call it.
  int split(int colour);

  // Makes calls on a communicator, as one group, and returns once their kernels are queued.
  void run(int number, const std::function<void(ncclComm_t)>& calls);

  // Throws after an abort, or if NCCL has found an error in the background.
  void poll();

  void abort(const std::string& why);

 private:
  void guarded(const std::function<void()>& work);
  void settle(int number, Backoff::Clock::time_point deadline = Backoff::Clock::time_point::max());
  void abort_locked(const std::string& why);

  int rank_;
  int ordinal_;
  std::mutex mutex_;
  std::vector<ncclComm_t> comms_;
  ncclComm_t child_ = nullptr;  // A thread of NCCL's sets it when a split ends.
  std::string failure_;
};

}  // namespace shardwright::internal
