// What each call of a Job asks of the trainer and its workers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/job/evaluation_plans.h"
#include "launcher/job/job.h"
#include "launcher/job/trainer.h"

namespace shardwright::internal {

// Used from one thread at a time. Each call checks its arguments before it tells the workers
// anything.
class Session {
 public:
  // Returns when the workers have compiled the plan and hold its parameters.
  Session(const Plan& plan, const LaunchOptions& options);

  // How many worker groups the job has had. Each restart makes another.
  int attempts() const { return trainer_.attempts(); }
  std::vector<int64_t> worker_pids();
  int64_t steps_done() const { return trainer_.steps_done(); }
  std::exception_ptr interruption() const { return trainer_.interruption(); }
  // After an exception: why the job cannot go on, if it cannot.
  std::optional<std::string> failure() { return stopped_ ? stopped_ : trainer_.failure(); }

  // Saves a checkpoint if one is due. If the run has been asked to stop, ends it and throws Exit.
  void obey_requests();
  // See Trainer::end.
  void end(Ending ending, const std::string& why);

  StepResult step(const Arrays& feeds, const StepOptions& options);
  std::shared_ptr<const CheckedData> check_data(const data::Dataset& dataset);
  void train(const std::shared_ptr<const CheckedData>& data, int64_t steps,
             const std::function<void(const StepResult&)>& watch);

  std::vector<Array> evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs);
  std::vector<Array> predict(const Arrays& samples, const std::vector<Tensor>& outputs);
  Arrays gradients(const Arrays& feeds);
  std::vector<Array> outputs(const Arrays& feeds);

  Arrays parameters();
  Array parameter(const std::string& name);
  void set_parameters(const Arrays& values);
  std::string provenance() const { return trainer_.provenance(); }

  void save(const std::filesystem::path& folder);
  std::filesystem::path checkpoint();
  void load(const std::filesystem::path& folder, bool with_state);

 private:
  using Values = std::map<int, Array>;  // By the graph's values.

  void adopt_workers();
  const Planned& planned() const { return PlanAccess::get(trainer_.plan()); }
  void require_optimizer(std::string_view call) const;
  void require_parameter(const std::string& name) const;
  void run_unchanged(const Arrays& feeds, const Planned& planned, int plan);
  void read(const std::vector<int>& values, const Planned& planned, int plan, Values& results);
  void run_evaluation_plan(const std::vector<int>& values, const Arrays& feeds, bool training,
                           Values& results);

  std::vector<int> outputs_;  // The values that the user gave to `plan`.
  GraphLock graph_lock_;
  Trainer trainer_;
  std::set<int> fetchable_;  // The outputs that can be read from the plan after it has updated.
  std::optional<EvaluationPlans> evaluations_;
  // The resumed state, held until the first step, whose data must match it.
  std::optional<RunState> resumed_;
  std::shared_ptr<const CheckedData> data_;  // The data that the trainer now reads.
  std::optional<std::string> stopped_;  // How it stopped, once it has obeyed a request to stop.
};

}  // namespace shardwright::internal
