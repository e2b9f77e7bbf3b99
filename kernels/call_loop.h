// A library call that no device has a kernel for, because it is a loop over matmuls and generated
// calls. A plan holds it as one call with a workspace, so the plan's size and its planning time do
// not grow with the loop, and no pass can keep one turn's temporaries alive during the next. A
// worker unrolls it when it prepares its kernels.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/device/device.h"

namespace shardwright::internal {

// The launches of one such call, in order.
class CallLoop {
 public:
  struct Launch {
    int part = 0;
    std::vector<int64_t> offsets;  // Of each operand from the start of its buffer, in bytes.
    std::vector<int64_t> arguments;
  };

  // `call` has its buffers numbered in order: its inputs, and then its outputs.
  explicit CallLoop(Call call) : call_(std::move(call)) {}

  const Call& call() const { return call_; }
  // A new buffer, which follows the earlier ones in the call's workspace.
  int add_buffer(int64_t bytes);
  // Adds a launch of a matmul or a generated call, whose kArgument terms number `arguments`. Its
  // views lie in the loop's buffers, and those of one buffer have the same offset.
  void add(Call part, const std::vector<int64_t>& arguments = {});

  // Launches that differ only in their arguments, and in offsets of the same alignment, share one.
  const std::vector<Call>& parts() const { return parts_; }
  const std::vector<Launch>& launches() const { return launches_; }
  // Where each of the added buffers begins in the workspace, and then where the last one ends.
  const std::vector<int64_t>& workspace_offsets() const { return workspace_offsets_; }

 private:
  Call call_;
  std::vector<Call> given_;  // Each part as it was added, before its indices were merged.
  std::vector<Call> parts_;
  std::vector<Launch> launches_;
  std::vector<int64_t> workspace_offsets_ = {0};
};

// The bytes of the workspace that a loop's buffer of this size takes.
inline int64_t loop_buffer_bytes(int64_t bytes) {
  return (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
}

// As `Device::prepare`, for calls of which some may be loops.
std::vector<std::shared_ptr<Kernel>> prepare_calls(Device& device,
                                                   std::span<const Call* const> calls);

// Visits a kernel from `prepare_calls`, or if it is a loop, each part with its first launch's
// operands. A part's views then have `call`'s buffer numbers, or -1 within its workspace.
using PartVisitor = std::function<void(Kernel&, const Call&, const Operands&)>;
void for_each_device_kernel(Kernel& kernel, const Call& call, const Operands& operands,
                            const PartVisitor& visit);

}  // namespace shardwright::internal
