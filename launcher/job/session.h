// A job's workers while they live, and what each call of a Job asks of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/coordinator.h"
#include "launcher/job.h"
#include "launcher/job/side_plans.h"
#include "launcher/run/run.h"

namespace shardwright::internal {

// Used from one thread at a time. Each call checks its arguments before it tells the workers
// anything.
class Session {
 public:
  // Returns when the workers have compiled the plan and hold its parameters.
  Session(const Plan& plan, const LaunchOptions& options);
  ~Session();

  std::vector<WorkerView> workers() const { return crew_->views(); }
  int64_t steps_done() const { return steps_; }
  // After an exception: why the job cannot go on, if it cannot.
  std::optional<std::string> failure();

  StepResult step(const Arrays& feeds, const StepOptions& options);
  std::shared_ptr<const DataSource> check_data(const data::Dataset& dataset);
  StepResult step(const std::shared_ptr<const DataSource>& source);

  std::vector<Array> evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs);
  std::vector<Array> predict(const Arrays& samples, const std::vector<Tensor>& outputs);
  Arrays gradients(const Arrays& feeds);
  std::vector<Array> outputs(const Arrays& feeds);

  Arrays parameters() { return coordinator_->read(PortKind::kParameter); }
  Array parameter(const std::string& name);
  void set_parameters(const Arrays& values);

  void save(const std::filesystem::path& folder);
  std::filesystem::path checkpoint();
  void load(const std::filesystem::path& folder, bool with_state);

 private:
  using Values = std::map<int, Array>;  // By the graph's values.

  void start_alone(const LaunchOptions& options);
  void start_run(const LaunchOptions& options);
  void obey_requests();

  const Planned& planned() const { return PlanAccess::get(host_); }
  void require_optimizer(std::string_view call) const;
  void require_parameter(const std::string& name) const;
  StepResult update(const Arrays* feeds, std::optional<double> lr);
  void run_unchanged(const Arrays& feeds, const Planned& planned, int plan);
  void read(const std::vector<int>& values, const Planned& planned, int plan, Values& results);
  void compute_beside(const std::vector<int>& values, const Arrays& feeds, bool training,
                      Values& results);

  std::vector<int> outputs_;  // The user's.
  Plan host_;
  std::set<int> kept_;  // The outputs that can be read from the host after it has updated.
  // With an `out`, the run has the launcher and the coordinator.
  std::optional<Run> run_;
  std::optional<std::string> run_ended_;
  std::optional<Launcher> own_launcher_;
  std::optional<Coordinator> own_coordinator_;
  Crew* crew_ = nullptr;
  Coordinator* coordinator_ = nullptr;
  std::optional<SidePlans> sides_;
  std::shared_ptr<const DataSource> source_;  // The one that the workers have open.
  int64_t steps_ = 0;
};

}  // namespace shardwright::internal
