// Running a plan on worker processes.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/array.h"
#include "parallel/plan.h"
#include "runtime/dataset.h"

namespace shardwright {

struct LaunchOptions {
  // The `shardwright` program, which the workers run. By default, the one beside the running
  // executable, or else the one on PATH.
  std::filesystem::path program;
  // Where each rank's log is kept. By default, the logs go when the job does.
  std::filesystem::path log_directory;
  // Called on the calling thread about every 50 ms while any call waits for the workers. If it
  // throws, the workers stop and that exception leaves the call.
  std::function<void()> poll;
};

struct StepOptions {
  // Stands for the optimizer's rate in this step. Groups with their own keep their ratio to its
  // peak.
  std::optional<double> lr = std::nullopt;
  // Any tensors of the graph, as this step computes them before its update.
  std::vector<Tensor> fetch = {};
};

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  // Before clipping.
  double lr = 0;
  int64_t step = 0;  // From 1.
  std::vector<Array> fetched;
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
  StepResult step(const Arrays& feeds, const StepOptions& options = {});

  // Runs `steps` more steps on data that the workers read themselves, and reports each as it ends.
  void fit(const data::Dataset& dataset, int64_t steps,
           const std::function<void(const StepResult&)>& report = {});

  // Any tensors of the graph, by default those given to `plan`, with dropout off and the present
  // parameters. Changes nothing.
  std::vector<Array> evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs = {});

  // The next step's gradients, before clipping, by their parameters' names. Changes nothing.
  Arrays gradients(const Arrays& feeds);

  // The tensors that were given to `plan`, in that order. Changes nothing.
  std::vector<Array> outputs(const Arrays& feeds);

  // Whole parameters and buffers.
  Arrays parameters();
  Array parameter(const std::string& name);
  // Overwrites those that are named.
  void set_parameters(const Arrays& values);

  // A checkpoint folder: parameters, buffers, the optimizer's state and the step. Any layout can
  // load it. One that does not suit the graph is a ValueError, and changes nothing.
  void save(const std::filesystem::path& folder);
  void load(const std::filesystem::path& folder);

  int64_t steps_done() const;
  std::vector<int64_t> worker_pids() const;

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
