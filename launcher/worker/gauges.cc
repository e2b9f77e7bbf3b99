#include "launcher/worker/gauges.h"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/os/host.h"
#include "launcher/rpc/wire.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kStepsKept = 1024;
constexpr int64_t kStepsInMean = 8;
constexpr int kMostTracedSteps = 1000;
constexpr int kMostSpans = 1'000'000;  // A trace ends with the step that passes this.
constexpr auto kCancelCheck = 200ms;

int64_t nanoseconds(double milliseconds) { return static_cast<int64_t>(milliseconds * 1e6); }

rpc::Timeline::Span& add_span(rpc::Timeline& timeline, std::string name, std::string category,
                              int64_t begin, int64_t length) {
  rpc::Timeline::Span& span = *timeline.add_spans();
  span.set_name(as_utf8(std::move(name)));
  span.set_category(std::move(category));
  span.set_begin_unix_nanoseconds(begin);
  span.set_nanoseconds(length);
  return span;
}

}  // namespace

Gauges::DiskWork::DiskWork(Gauges& gauges, ActivityKind kind, const std::string& path)
    : gauges_(gauges), kind_(kind) {
  const std::lock_guard lock(gauges_.mutex_);
  rpc::Report::DiskWork& work = gauges_.disk_work_[kind_];
  work.set_path(path);
  work.set_saving(kind_ == ActivityKind::kSaving);
  work.set_progress(++gauges_.disk_progress_);
}

Gauges::DiskWork::~DiskWork() {
  const std::lock_guard lock(gauges_.mutex_);
  gauges_.disk_work_.erase(kind_);
}

void Gauges::DiskWork::advance() {
  const std::lock_guard lock(gauges_.mutex_);
  gauges_.disk_work_[kind_].set_progress(++gauges_.disk_progress_);
}

Reader Gauges::DiskWork::watched(Reader reader) {
  return [this, reader = std::move(reader)](const std::string& name, const Box& box) {
    Array part = reader(name, box);
    advance();
    return part;
  };
}

void Gauges::add_step(rpc::StepMetrics metrics) {
  const std::lock_guard lock(mutex_);
  // The second step replaces the first, which also touched every page for the first time.
  const auto weight = static_cast<double>(std::clamp<int64_t>(step_count_, 1, kStepsInMean));
  busy_ms_ += (metrics.compute_ms() + metrics.data_wait_ms() - busy_ms_) / weight;
  if (steps_.size() == kStepsKept) steps_.pop_front();
  steps_.push_back(std::move(metrics));
  ++step_count_;
  changed_.notify_all();
}

bool Gauges::is_traced(int64_t step) const {
  const std::lock_guard lock(mutex_);
  return recording_ && recording_->steps_left > 0 && step >= recording_->first_step;
}

void Gauges::add_to_trace(int64_t step, WallClock::time_point began, double agreeing_ms,
                          const StepStats& stats, const PlanData& plan, int rank) {
  const std::lock_guard lock(mutex_);
  if (!recording_ || recording_->steps_left == 0 || step < recording_->first_step) return;
  rpc::Timeline& timeline = recording_->timeline;
  const int64_t begin = began.time_since_epoch() / 1ns;
  int64_t now = begin;
  rpc::Timeline::Span& whole = add_span(timeline, fmt::format("step {}", step), "step", begin, 0);
  const auto add = [&](std::string name, std::string category, double milliseconds) {
    now += add_span(timeline, std::move(name), std::move(category), now, nanoseconds(milliseconds))
               .nanoseconds();
  };
  add("read data", "data", stats.data_wait_ms);
  if (agreeing_ms > 0)
    add("wait for all_reduce \"next step\"", describe(CallKind::kTransfer), agreeing_ms);
  const std::vector<Call>& calls = plan.program_of(rank).calls;
  for (const auto& [instruction, ms] : stats.timeline) {
    const Call& call = calls[instruction.call];
    const char* verb = instruction.kind == Instruction::Kind::kStart  ? "start "
                       : instruction.kind == Instruction::Kind::kWait ? "wait for "
                                                                      : "";
    add(verb + op_name(plan, call), describe(call.kind), ms);
  }
  whole.set_nanoseconds(now - begin);
  recording_->steps_left = timeline.spans_size() > kMostSpans ? 0 : recording_->steps_left - 1;
  changed_.notify_all();
}

void Gauges::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

rpc::Activity Gauges::current_activity() const {
  rpc::Activity activity = store_activity(activity_->look());
  activity.set_writing_checkpoint(writing_checkpoint_);
  return activity;
}

rpc::Memory Gauges::memory() const {
  rpc::Memory memory;
  memory.set_resident_bytes(resident_bytes());
  memory.set_peak_resident_bytes(std::max(peak_resident_bytes(), memory.resident_bytes()));
  memory.set_arena_bytes(arena_bytes_);
  return memory;
}

std::optional<rpc::StepMetrics> Gauges::last_step() const {
  const std::lock_guard lock(mutex_);
  return steps_.empty() ? std::nullopt : std::optional(steps_.back());
}

rpc::Report::Timing Gauges::timing() const {
  rpc::Report::Timing timing;
  rpc::Report::Stats& last = *timing.mutable_last();
  last.set_peak_resident_bytes(peak_resident_bytes());
  const std::lock_guard lock(mutex_);
  if (steps_.empty()) return timing;
  timing.set_steps(step_count_);
  timing.set_busy_ms(busy_ms_);
  last.set_compute_ms(steps_.back().compute_ms());
  last.set_comm_wait_ms(steps_.back().comm_wait_ms());
  last.set_data_wait_ms(steps_.back().data_wait_ms());
  last.set_matrix_flops(steps_.back().matrix_flops());
  last.set_bytes_sent(steps_.back().bytes_sent());
  return timing;
}

rpc::Report Gauges::heartbeat() const {
  rpc::Report report;
  rpc::Report::Heartbeat& beat = *report.mutable_heartbeat();
  *beat.mutable_activity() = current_activity();
  *beat.mutable_memory() = memory();
  *beat.mutable_timing() = timing();
  const std::lock_guard lock(mutex_);
  for (const auto& [kind, work] : disk_work_) *beat.add_disk_work() = work;
  return report;
}

void Gauges::follow_steps(const std::function<bool(const rpc::StepMetrics&)>& take,
                          const Cancelled& cancelled) {
  std::unique_lock lock(mutex_);
  for (int64_t next = std::max<int64_t>(step_count_ - 1, 0); !cancelled();) {
    changed_.wait_for(lock, kCancelCheck, [&] { return closed_ || next < step_count_; });
    if (next == step_count_) {
      if (closed_) return;
      continue;
    }
    const int64_t oldest = step_count_ - std::ssize(steps_);
    next = std::max(next, oldest);
    const rpc::StepMetrics metrics = steps_[next++ - oldest];
    lock.unlock();  // A slow reader must not hold the rank up.
    if (!take(metrics)) return;
    lock.lock();
  }
}

std::optional<rpc::Timeline> Gauges::trace(const rpc::TraceRequest& request,
                                           const Cancelled& cancelled) {
  const auto deadline =
      Clock::now() + Seconds(request.wait_seconds() > 0 ? request.wait_seconds() : 60);
  std::unique_lock lock(mutex_);
  if (recording_) return std::nullopt;
  recording_ = {request.first_step(), std::clamp(request.steps(), 1, kMostTracedSteps)};
  const auto has_ended = [&] { return closed_ || recording_->steps_left == 0; };
  while (!changed_.wait_for(lock, kCancelCheck, has_ended) && Clock::now() < deadline &&
         !cancelled()) {
  }
  rpc::Timeline timeline = std::move(recording_->timeline);
  timeline.set_complete(recording_->steps_left == 0);
  recording_.reset();
  if (!timeline.complete()) {
    add_span(timeline, "now " + describe(activity_->look()), "unfinished",
             WallClock::now().time_since_epoch() / 1ns, nanoseconds(1));
  }
  return timeline;
}

}  // namespace shardwright::internal
