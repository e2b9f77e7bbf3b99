#include "parallel/cost/simulate.h"

#include <algorithm>
#include <unordered_map>

#include "parallel/cost/timing.h"
#include "parallel/verify/check.h"

namespace shardwright::internal {
namespace {

// Some kernels, and then the start of a transfer, the wait for one, or neither.
struct Segment {
  double compute = 0;
  Instruction::Kind kind = Instruction::Kind::kLaunch;
  int transfer = 0;
};

struct Queued {
  int transfer = 0;
  double issued = 0;
  double end = 0;
};

// The progress of the rank that stands for one stage.
struct Lane {
  const Program* program = nullptr;
  std::vector<std::vector<Segment>> tasks;
  size_t entry = 0;
  size_t segment = 0;
  double clock = 0;
  double entry_began = 0;
  std::vector<Queued> queue;
  size_t timed = 0;                            // How many of the queued transfers have a known end.
  std::unordered_map<int64_t, size_t> places;  // In the queue, by transfer and micro-batch.
  size_t met = 0;     // How many of the queue had been started when its ranks last met.
  double worked = 0;  // Seconds of compute since then.
  StepTime spent;
};

class Simulator {
 public:
  Simulator(const PlanData& plan, const Cluster& cluster, std::vector<TimedTask>* timeline)
      : plan_(plan), timing_(cluster, plan.ranks(), plan.stage_ranks), timeline_(timeline) {
    for (const Transfer& transfer : plan.transfers) seconds_.push_back(timing_.transfer(transfer));
    for (int rank = 0; rank < plan.ranks(); rank += plan.stage_ranks) {
      Lane& lane = lanes_.emplace_back(Lane{.program = &plan.program_of(rank)});
      for (const Task& task : lane.program->tasks)
        lane.tasks.push_back(segments_of(*lane.program, task));
    }
  }

  StepTime run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int stage = 0; stage < std::ssize(lanes_); ++stage) moved |= advance(stage);
    }
    StepTime mean;
    double end = 0;
    const auto stages = static_cast<double>(lanes_.size());
    for (const Lane& lane : lanes_) {
      if (lane.entry < lane.program->order.size()) refuse_plan("its stages would wait for ever");
      end = std::max(end, lane.clock);
      mean.compute += lane.spent.compute / stages;
      mean.communication += lane.spent.communication / stages;
    }
    const double busy = mean.compute + mean.communication;
    mean.bubble = std::max(std::max(end, timing_.shared_floor(busy * plan_.ranks())) - busy, 0.0);
    mean.compute += timing_.rates().step;
    return mean;
  }

 private:
  std::vector<Segment> segments_of(const Program& program, const Task& task) const {
    std::vector<Segment> segments(1);
    if (task.phase == Phase::kInit) return segments;
    for (const Instruction& instruction : task.instructions) {
      const Call& call = program.calls[instruction.call];
      if (instruction.kind == Instruction::Kind::kLaunch) {
        segments.back().compute += timing_.call(call);
        continue;
      }
      if (instruction.kind == Instruction::Kind::kStart)
        segments.back().compute += copies_for(call);
      segments.back().kind = instruction.kind;
      segments.back().transfer = static_cast<int>(attr<int64_t>(call.attrs, "transfer"));
      segments.emplace_back();
    }
    return segments;
  }

  // Packing and unpacking, or all of a slice.
  double copies_for(const Call& call) const {
    const bool slices = transfer_of(plan_, call).kind == TransferKind::kSlice;
    const int64_t bytes = slices ? reach(call.outputs[0]) : call.workspace_bytes;
    return bytes == 0 ? 0 : timing_.launch() + timing_.loops(2 * static_cast<double>(bytes), 0);
  }

  static double free_at(const Lane& lane) {
    return std::max(lane.queue[lane.timed].issued,
                    lane.timed == 0 ? 0 : lane.queue[lane.timed - 1].end);
  }

  // Times as much of a stage's queue as other stages allow, and of theirs in turn.
  void drain(int first) {
    for (std::vector<int> pending = {first}; !pending.empty();) {
      const int stage = pending.back();
      pending.pop_back();
      for (Lane& lane = lanes_[stage]; lane.timed < lane.queue.size();) {
        const int number = lane.queue[lane.timed].transfer;
        const int peer =
            plan_.transfers[number].from_stage + plan_.transfers[number].to_stage - stage;
        Lane& other = lanes_[peer];
        if (other.timed == other.queue.size() || other.queue[other.timed].transfer != number) break;
        const double end = std::max(free_at(lane), free_at(other)) + seconds_[number];
        lane.queue[lane.timed++].end = end;
        if (peer == stage) continue;
        other.queue[other.timed++].end = end;
        pending.push_back(peer);
      }
    }
  }

  // Ranks drift apart as they compute, though by no more than a share of that time.
  void meet(Lane& lane, size_t place) const {
    constexpr double kMostDrift = 0.1;
    const Transfer& transfer = plan_.transfers[lane.queue[place].transfer];
    if (place < lane.met || transfer.from_stage != transfer.to_stage ||
        transfer.kind == TransferKind::kSlice)
      return;
    const double lost =
        std::min(timing_.rates().meeting, kMostDrift * std::exchange(lane.worked, 0));
    lane.met = lane.queue.size();
    lane.clock += lost;
    lane.spent.communication += lost;
  }

  // The part of a wait in which bytes are moving is communication, and the rest a bubble.
  void wait(Lane& lane, size_t place) const {
    for (size_t i = place + 1; i-- > 0 && lane.queue[i].end > lane.clock;) {
      lane.spent.communication +=
          std::min(seconds_[lane.queue[i].transfer], lane.queue[i].end - lane.clock);
    }
    lane.clock = std::max(lane.clock, lane.queue[place].end);
  }

  // False if it is a wait whose end is not yet known.
  bool play(int stage, const Segment& segment, int micro_batch) {
    Lane& lane = lanes_[stage];
    const int64_t key = int64_t{segment.transfer} * plan_.micro_batches + micro_batch;
    const bool waits = segment.kind == Instruction::Kind::kWait;
    const auto place = waits ? lane.places.find(key) : lane.places.end();
    if (waits && place->second >= lane.timed) return false;
    lane.clock += segment.compute;
    lane.spent.compute += segment.compute;
    lane.worked += segment.compute;
    if (waits) {
      meet(lane, place->second);
      wait(lane, place->second);
      lane.places.erase(place);
    } else if (segment.kind == Instruction::Kind::kStart) {
      lane.places[key] = lane.queue.size();
      lane.queue.push_back({segment.transfer, lane.clock});
      const double taken = (1 - timing_.rates().overlap) * seconds_[segment.transfer];
      lane.clock += taken;
      lane.spent.communication += taken;
      drain(stage);
    }
    return true;
  }

  bool advance(int stage) {
    Lane& lane = lanes_[stage];
    bool moved = false;
    for (; lane.entry < lane.program->order.size(); ++lane.entry, lane.segment = 0) {
      const Entry& entry = lane.program->order[lane.entry];
      const std::vector<Segment>& segments = lane.tasks[entry.task];
      if (lane.segment == 0) lane.entry_began = lane.clock;
      for (; lane.segment < segments.size(); ++lane.segment, moved = true) {
        if (!play(stage, segments[lane.segment], entry.micro_batch)) return moved;
      }
      if (timeline_ != nullptr && computes(*lane.program, lane.program->tasks[entry.task]))
        timeline_->push_back({stage, static_cast<int>(lane.entry), lane.entry_began, lane.clock});
    }
    return moved;
  }

  static bool computes(const Program& program, const Task& task) {
    if (task.phase == Phase::kInit || task.instructions.empty()) return false;
    const Call& first = program.calls[task.instructions[0].call];
    return first.kind != CallKind::kTransfer || (!first.inputs.empty() && !first.outputs.empty());
  }

  const PlanData& plan_;
  Timing timing_;
  std::vector<TimedTask>* timeline_;
  std::vector<double> seconds_;  // How long each transfer takes.
  std::vector<Lane> lanes_;
};

}  // namespace

StepTime simulate(const PlanData& plan, const Cluster& cluster, std::vector<TimedTask>* timeline) {
  return Simulator(plan, cluster, timeline).run();
}

}  // namespace shardwright::internal
