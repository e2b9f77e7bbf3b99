// Where a rank's buffers lie in its device's memory.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/device/device.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// One allocation, divided as the plan says. With SHARDWRIGHT_SEPARATE_BUFFERS=1, each slot of each
// buffer is instead an allocation of its own, with no padding, so that a memory checker sees a
// kernel that runs past its operand. No memory is then used twice, so it takes far more.
class Arena {
 public:
  // `borrowed` has the addresses of the buffers that lie in another arena.
  Arena(const PlanData& plan, int rank, Device& device, const std::map<int, std::byte*>& borrowed);

  std::byte* address(int buffer, int micro_batch) const {
    return slots_[buffer][micro_batch % slots_[buffer].size()];
  }

 private:
  void allocate_together(const Program& program, Device& device);
  void allocate_apart(const PlanData& plan, int rank, Device& device);

  std::vector<std::unique_ptr<Buffer>> allocations_;
  std::vector<std::vector<std::byte*>> slots_;  // The address of each slot of each buffer.
};

}  // namespace shardwright::internal
