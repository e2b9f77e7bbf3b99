// What a rank is doing, for other threads to see.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The values are in the order of those in proto/monitor.proto.
enum class ActivityKind : uint8_t {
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

struct ActivitySnapshot {
  ActivityKind kind = ActivityKind::kIdle;
  std::string op;
  int64_t step = 0;      // The last step that the rank began.
  int64_t progress = 0;  // A counter for hang detection, which rises as the rank works.
};

// Describes an activity without its step, as in `waiting in all_reduce "loss"`.
std::string describe(const ActivitySnapshot& snapshot);

// The names of a call's nodes, after its kind if it is a transfer: `all_reduce "loss"`.
std::string op_name(const PlanData& plan, const Call& call);

// A rank's current activity. The rank's own thread writes it, and any thread may read it.
class Activity {
 public:
  // The scope of one step, in which the plan's calls may be named. Afterwards the rank is idle.
  class Step {
   public:
    Step(Activity& activity, int64_t step, const PlanData& plan, const Communicator& communicator);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step();

   private:
    Activity& activity_;
  };

  void enter(ActivityKind kind, const Call* call = nullptr);
  // Resets the step's number, after a step that was begun and then abandoned.
  void set_step(int64_t step);
  // Records a collective that is queued on a GPU, and will run asynchronously.
  void queue(int64_t ticket, const Call& call);

  ActivitySnapshot look() const;

 private:
  mutable std::mutex mutex_;
  ActivityKind kind_ = ActivityKind::kIdle;
  int64_t step_ = 0;
  int64_t progress_ = 0;
  const Call* call_ = nullptr;
  const PlanData* plan_ = nullptr;
  const Communicator* communicator_ = nullptr;
  std::vector<std::pair<int64_t, const Call*>> queued_;
};

}  // namespace shardwright::internal
