// Drives the workers of one job through a plan.
#pragma once

#include <deque>
#include <filesystem>
#include <memory>
#include <vector>

#include "launcher/hub.h"
#include "parallel/plan_data.h"
#include "runtime/data.h"
#include "runtime/executor.h"

namespace shardwright::internal {

struct RankReport {
  StepStats stats;
  int64_t peak_resident_bytes = 0;
};

struct StepReport {
  int64_t step = 0;
  double loss = 0;  // These three are 0 for a forward-only plan.
  double grad_norm = 0;
  double lr = 0;
  std::vector<RankReport> ranks;
};

// Throws an Error that names the step, unless its loss and gradient norm are finite.
void require_finite(const StepReport& report);

// Used from one thread at a time. Each call throws an Error if the job has failed.
class Coordinator {
 public:
  // The hub's workers have said hello. Each checks the plan; then they connect and compile it.
  Coordinator(Hub& hub, std::shared_ptr<const PlanData> plan, int threads_per_worker);

  // From now on, workers read the feeds of each step themselves.
  void use_data(const DataOptions& data);

  void write_parameter(const std::string& name, const Array& value);

  // Queues a step behind those that are not finished, so that workers need not wait for it.
  void start_step(int64_t step, const Arrays& feeds = {}, bool update = true);
  // Waits for the oldest. Only these two may be called while any is not finished.
  StepReport finish_step();

  // Whole parameters, gradients or outputs.
  Arrays read(PortKind kind);

  // Returns when every rank's share of a checkpoint is on the disk. It is not yet committed.
  void save(const std::filesystem::path& folder);

 private:
  void broadcast(const rpc::Command& command, std::string_view attachment = {});
  void wait_for_all();
  // To the ranks that have such a port.
  void send_tensor(PortKind kind, const std::string& name, const Array& value);

  Hub& hub_;
  std::shared_ptr<const PlanData> plan_;
  std::deque<int64_t> steps_;
};

}  // namespace shardwright::internal
