// Running a plan on worker processes.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "core/array.h"
#include "parallel/plan.h"

namespace shardwright {

struct LaunchOptions {
  // The `shardwright` program, which the workers run. By default, the one beside the running
  // executable, or else the one on PATH.
  std::filesystem::path program;
  // Where each rank's log is kept. By default, the logs go when the job does.
  std::filesystem::path log_directory;
};

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  // Before clipping.
};

// One worker process for each rank of a plan, used from one thread at a time. Feeds that do not
// suit the plan are a ValueError or a TypeError, and the job goes on. When a worker fails, all of
// them stop, and that call and every later one throw an Error that names its rank.
class Job {
 public:
  Job(Job&&) noexcept;
  Job& operator=(Job&&) noexcept;
  // Stops the workers. They also stop if this process dies.
  ~Job();

  // Runs the next training step. A loss or gradient norm that is not finite is an Error that names
  // the step; the workers stay, so that the parameters can be read.
  StepResult step(const Arrays& feeds);

  // The next step's gradients, before clipping, by their parameters' names. Changes nothing.
  Arrays gradients(const Arrays& feeds);

  // The tensors that were given to `plan`, in that order. Changes nothing.
  std::vector<Array> outputs(const Arrays& feeds);

  Arrays parameters();

 private:
  struct State;
  friend Job launch(const Plan& plan, const LaunchOptions& options);
  explicit Job(std::unique_ptr<State> state);
  State& state();

  std::unique_ptr<State> state_;
};

// Starts the workers on this host, on the kind of device that the plan is for, and returns when
// they have compiled the plan and hold its parameters.
Job launch(const Plan& plan, const LaunchOptions& options = {});

}  // namespace shardwright
