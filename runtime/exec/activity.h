// What a rank is doing, for other threads to see.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// In the order of proto/monitor.proto.
enum class Doing : uint8_t {
  kIdle,
  kConnecting,
  kCompiling,
  kLoading,
  kSaving,
  kReadingData,
  kComputing,
  kCommunicating,
  kWaitingForDevice,
};

struct Sight {
  Doing doing = Doing::kIdle;
  std::string op;
  int64_t step = 0;      // The last that it began.
  int64_t progress = 0;  // Rises whenever the rank gets anywhere.
};

// `waiting in all_reduce "loss"`, without the step.
std::string describe(const Sight& sight);

// The names of a call's nodes, after its kind if it is a transfer: `all_reduce "loss"`.
std::string op_name(const PlanData& plan, const Call& call);

// The rank's own thread writes it, and any thread may look.
class Activity {
 public:
  // While it lives, the plan's calls may be named. Afterwards the rank is idle.
  class Step {
   public:
    Step(Activity& activity, int64_t step, const PlanData& plan, const Communicator& communicator);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step();

   private:
    Activity& activity_;
  };

  void enter(Doing doing, const Call* call = nullptr);
  // For a step that was begun and then left out.
  void set_step(int64_t step);
  // A collective that a device will come to in its own time.
  void queue(int64_t ticket, const Call& call);

  Sight look() const;

 private:
  mutable std::mutex mutex_;
  Doing doing_ = Doing::kIdle;
  int64_t step_ = 0;
  int64_t progress_ = 0;
  const Call* call_ = nullptr;
  const PlanData* plan_ = nullptr;
  const Communicator* communicator_ = nullptr;
  std::vector<std::pair<int64_t, const Call*>> queued_;
};

}  // namespace shardwright::internal
