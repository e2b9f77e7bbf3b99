// What a worker knows of itself. Its rank writes it, and its server and heartbeat read it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "proto/worker.pb.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

class Gauges {
 public:
  using WallClock = std::chrono::system_clock;
  using Cancelled = std::function<bool()>;

  // While it lives, heartbeats tell of a save or a load, which fails if it stops advancing. A rank
  // has at most one of each.
  class DiskWork {
   public:
    DiskWork(Gauges& gauges, ActivityKind kind, const std::string& path);
    DiskWork(const DiskWork&) = delete;
    DiskWork& operator=(const DiskWork&) = delete;
    ~DiskWork();

    void advance();
    // Wraps a reader, so that each box that it reads counts as progress.
    Reader watched(Reader reader);

   private:
    Gauges& gauges_;
    ActivityKind kind_;
  };

  // Only the rank's thread calls the functions from here to `close`.

  const std::shared_ptr<Activity>& activity() { return activity_; }
  void set_arena_bytes(int64_t bytes) { arena_bytes_ = bytes; }
  void set_writing_checkpoint(bool writing) { writing_checkpoint_ = writing; }
  void add_step(rpc::StepMetrics metrics);
  // Whether a trace wants this step. If so, it is profiled and given to `add_to_trace`.
  bool is_traced(int64_t step) const;
  void add_to_trace(int64_t step, WallClock::time_point began, double agreeing_ms,
                    const StepStats& stats, const PlanData& plan, int rank);
  // Ends the waits of `follow_steps` and `trace`.
  void close();

  // Any thread may call the functions from here on.

  rpc::Activity current_activity() const;
  rpc::Memory memory() const;
  std::optional<rpc::StepMetrics> last_step() const;
  rpc::Report::Timing timing() const;
  rpc::Report heartbeat() const;
  // Calls `take` with the last step and each later one, until it returns false.
  void follow_steps(const std::function<bool(const rpc::StepMetrics&)>& take,
                    const Cancelled& cancelled);
  // Records a trace. Returns nothing if another is being recorded.
  std::optional<rpc::Timeline> trace(const rpc::TraceRequest& request, const Cancelled& cancelled);

 private:
  struct Recording {
    int64_t first_step = 0;
    int steps_left = 0;
    rpc::Timeline timeline;
  };

  std::shared_ptr<Activity> activity_ = std::make_shared<Activity>();
  std::atomic<int64_t> arena_bytes_ = 0;
  std::atomic<bool> writing_checkpoint_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<rpc::StepMetrics> steps_;  // The last few.
  int64_t step_count_ = 0;
  double busy_ms_ = 0;
  std::map<ActivityKind, rpc::Report::DiskWork> disk_work_;
  int64_t disk_progress_ = 0;
  std::optional<Recording> recording_;
  bool closed_ = false;
};

}  // namespace shardwright::internal
