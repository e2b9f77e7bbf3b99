// The interface for collective and point-to-point communication among the ranks of one job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

struct Message {
  int peer = 0;  // A global rank other than this one.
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
  int group = 0;                  // An index into the process groups given to `connect`.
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

  // Creates the process groups. Every rank calls it, with lists of equal length. Entry i lists, in
  // ascending order, this rank's group in the i-th partition of all the ranks. A later call may add
  // groups, but must begin with the list of the previous call.
  virtual void connect(const std::vector<std::vector<int>>& groups) = 0;

  // Starts a collective after the work that is now queued on the device, and returns a ticket. The
  // caller must not touch the collective or its memory until it has waited for that ticket.
  virtual int64_t start(const Collective& collective) = 0;
  // Starts a bucket of collectives of one kind and group, as a single launch if the transport can.
  // Every member of the group must form the same bucket.
  virtual int64_t start_together(std::span<const Collective* const> collectives) {
    int64_t ticket = 0;
    for (const Collective* collective : collectives) ticket = start(*collective);
    return ticket;
  }
  // Work queued on the device from now on runs after the ticket's collective and all earlier ones.
  virtual void wait(int64_t ticket) = 0;

  // Returns the last ticket that is known to have finished. A wait on a GPU does not block the
  // host, so the caller cannot tell by itself. Any thread may call it.
  virtual int64_t finished() const { return 0; }
  // Returns how long waits have stalled the device since the last call. The device must be idle.
  virtual double take_device_wait_ms() { return 0; }

  // Makes this rank's current and later waits throw, if the transport can. Any thread may call it.
  virtual void abort() = 0;
};

// Makes communicators for ranks that are threads of this process, on host memory. Aborting one
// aborts all, and ranks that disagree on a collective get an Error. With `lazy`, a transfer moves
// its bytes as late as it may, at a wait, and its destination holds junk until then, which exposes
// races.
std::vector<std::unique_ptr<Communicator>> make_local_communicators(int ranks, bool lazy = false);

}  // namespace shardwright::internal
