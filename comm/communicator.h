// Moves bytes between the ranks of one job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

struct Message {
  int peer = 0;  // A rank of the job, never this one.
  std::byte* data = nullptr;
  int64_t bytes = 0;  // Above 0.
};

// One rank's part in one collective. Pointers are device memory.
struct Collective {
  enum class Kind : uint8_t {
    kAllReduce,      // `count` elements in and out; `send` may be `receive`. All get the same bits.
    kAllGather,      // `count` in; `count` from each member out, in the group's order.
    kReduceScatter,  // `count` for each member in; `count` out.
    kExchange,       // `sends` and `receives`, which progress together: one at most for each peer.
  };

  Kind kind = Kind::kAllReduce;
  int group = 0;                  // A number in the list given to `connect`.
  DType dtype = DType::kFloat32;  // NCCL reduces no 16-bit integers, so plans widen them first.
  Combiner combiner = Combiner::kSum;
  std::byte* send = nullptr;
  std::byte* receive = nullptr;
  int64_t count = 0;  // The same on every member. May be 0, or above 2^31.
  std::vector<Message> sends;
  std::vector<Message> receives;
};

// A rank's collectives run one at a time in the order of their starts, beside its compute stream.
// Ranks start the collectives that they share in one order, and never rely on a send's buffering.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Called by every rank, with lists of one length. Entry i is this rank's group, ascending, in the
  // i-th way of dividing all the ranks into groups. A later call's list begins with the last one's.
  virtual void connect(const std::vector<std::vector<int>>& groups) = 0;

  // Starts after the work that is now queued on the device, and returns a ticket. The collective
  // and its memory stay untouched until that ticket's `wait`.
  virtual int64_t start(const Collective& collective) = 0;
  // The same for several of one kind and group, as one where the transport can. Every member must
  // join the same ones.
  virtual int64_t start_together(std::span<const Collective* const> collectives) {
    int64_t ticket = 0;
    for (const Collective* collective : collectives) ticket = start(*collective);
    return ticket;
  }
  // Work queued on the device from now on runs after that collective, and all earlier ones.
  virtual void wait(int64_t ticket) = 0;

  // A device's waits do not hold the host up, so only the communicator can tell these two.
  // From any thread: the last ticket that is known to have finished.
  virtual int64_t finished() const { return 0; }
  // Once the device is idle: for how long waits have held it up, since the last call.
  virtual double take_device_wait_ms() { return 0; }

  // From any thread: makes this rank's current and later waits throw, where the transport can.
  virtual void abort() = 0;
};

// Ranks as threads of this process, on host memory. Aborting one aborts all, and ranks that
// disagree on a collective get an Error. With `lazy`, a transfer moves its bytes as late as it
// may, at a wait, and its destination holds junk until then, which exposes races.
std::vector<std::unique_ptr<Communicator>> make_local_communicators(int ranks, bool lazy = false);

}  // namespace shardwright::internal
