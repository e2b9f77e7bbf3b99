// Runs every rank of a plan as a thread of this process, for tests and for `verify`.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "parallel/plan.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

using DeviceFactory = std::function<std::unique_ptr<Device>()>;

constexpr int kMaxThreadRanks = 1024;

class LocalJob {
 public:
  // Devices must use host memory, unless there is only one. The default device is the CPU.
  // Transfers are as late as they may be, so a race in the plan gives wrong numbers. `poll` is
  // called about every 50 ms of a wait; if it throws, the ranks stop at their next transfer, for
  // good.
  explicit LocalJob(Plan plan, const DeviceFactory& make_device = {},
                    std::function<void()> poll = {});
  ~LocalJob();

  // Runs the next step, and returns each rank's figures. Without `update`, nothing advances.
  std::vector<StepStats> run(const Arrays& feeds, bool update = true);

  // These two read and write unsharded tensors.
  Arrays read(PortKind kind);
  void write(const Arrays& arrays);

 private:
  struct Rank;
  void on_every_rank(const std::function<void(Rank&)>& work);

  Plan plan_;
  std::function<void()> poll_;
  std::vector<Rank> ranks_;
  int64_t steps_ = 0;
};

}  // namespace shardwright::internal
