#include "runtime/exec/activity.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace shardwright::internal {

std::string describe(const ActivitySnapshot& snapshot) {
  static constexpr std::array kWords = {"idle",
                                        "connecting to the other ranks",
                                        "compiling",
                                        "loading a checkpoint",
                                        "saving a checkpoint",
                                        "reading its data",
                                        "computing",
                                        "waiting in",
                                        "waiting for its GPU"};
  const std::string words = kWords.at(static_cast<size_t>(snapshot.kind));
  return snapshot.op.empty() ? words : words + " " + snapshot.op;
}

std::string op_name(const PlanData& plan, const Call& call) {
  if (call.kind != CallKind::kTransfer) return call.name;
  const Transfer& transfer = transfer_of(plan, call);
  const std::string stages =
      transfer.from_stage == transfer.to_stage
          ? ""
          : fmt::format(" from stage {} to {}", transfer.from_stage, transfer.to_stage);
  return fmt::format("{} \"{}\"{}", describe(transfer.kind), transfer.name, stages);
}

Activity::Step::Step(Activity& activity, int64_t step, const PlanData& plan,
                     const Communicator& communicator)
    : activity_(activity) {
  const std::lock_guard lock(activity_.mutex_);
  activity_.step_ = step;
  activity_.plan_ = &plan;
  activity_.communicator_ = &communicator;
}

Activity::Step::~Step() {
  const std::lock_guard lock(activity_.mutex_);
  activity_.kind_ = ActivityKind::kIdle;
  activity_.call_ = nullptr;
  activity_.progress_ += std::ssize(activity_.queued_);
  activity_.queued_.clear();
}

void Activity::enter(ActivityKind kind, const Call* call) {
  const std::lock_guard lock(mutex_);
  kind_ = kind;
  call_ = kind == ActivityKind::kWaitingForDevice ? nullptr : call;
  ++progress_;
}

void Activity::set_step(int64_t step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
}

void Activity::queue(int64_t ticket, const Call& call) {
  const std::lock_guard lock(mutex_);
  queued_.emplace_back(ticket, &call);
}

ActivitySnapshot Activity::look() const {
  const std::lock_guard lock(mutex_);
  ActivitySnapshot snapshot{.kind = kind_, .step = step_, .progress = progress_};
  const Call* call = call_;
  if (!queued_.empty()) {
    const int64_t finished = communicator_->finished();
    const auto oldest =
        std::ranges::find_if(queued_, [&](const auto& each) { return each.first > finished; });
    snapshot.progress += oldest - queued_.begin();
    if (oldest != queued_.end()) {
      snapshot.kind = ActivityKind::kCommunicating;
      call = oldest->second;
    }
  }
  if (call != nullptr) {
    snapshot.op = op_name(*plan_, *call);
  } else if (snapshot.kind == ActivityKind::kCommunicating && step_ > 0) {
    snapshot.op = "all_reduce \"next step\"";  // Executor::agree's collective is not in the plan.
  }
  return snapshot;
}

}  // namespace shardwright::internal
