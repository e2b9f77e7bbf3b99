// Running a plan on worker processes.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/base/array.h"
#include "core/base/error.h"
#include "launcher/run/run_settings.h"
#include "parallel/plan.h"
#include "runtime/data/dataset.h"

namespace shardwright {

struct LaunchOptions {
  // The `shardwright` program, which the workers run. By default, the one beside the running
  // executable, or else the one on PATH.
  std::filesystem::path program;
  // Where each rank's log is kept. By default, the logs go when the job does.
  std::filesystem::path log_directory;
  // Called on the calling thread about every 50 ms while any call waits for the workers. If it
  // throws, the workers stop and that exception leaves the call. A job with an `out` first finishes
  // the step and saves, unless it throws again some seconds later.
  std::function<void()> poll;
  // Calls `work`, which reads the graph to learn of tensors made since the plan. Give one that
  // takes your lock if another thread may be adding to the graph.
  std::function<void(const std::function<void()>& work)> with_graph;
  // With an `out`, the logs go there instead, and signals ask the job to save and stop.
  RunSettings run = {};
};

// The program should now exit with this status. A call throws it when a job with an `out` has saved
// and stopped on request. So does `launch`, at the job's end, in every task but the first.
class Exit : public Error {
 public:
  Exit(const std::string& why, int status) : Error(why), status(status) {}

  int status;
};

struct StepOptions {
  // Replaces the optimizer's learning rate in this step. Parameter groups with their own rate keep
  // its ratio to the optimizer's peak rate.
  std::optional<double> lr = std::nullopt;
  // Any tensors of the graph, as this step computes them before its update. Those that were not
  // given to `plan` take a forward pass of their own, so the step's numbers stay as they are.
  std::vector<Tensor> fetch = {};
};

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  // Before clipping.
  double lr = 0;
  int64_t step = 0;  // From 1.
  std::vector<Array> fetched;
};

// How the program that drives a job has ended, for the status of its run.
enum class Ending : uint8_t { kDone, kInterrupted, kFailed };

// One worker process for each rank of a plan. Calls from several threads take turns. Feeds that do
// not suit the plan are a ValueError or a TypeError, and the job goes on. When a worker fails, all
// of them stop, and that call and every later one throw an Error that names its rank.
class Job {
 public:
  Job(Job&&) noexcept;
  Job& operator=(Job&&) noexcept;
  // Closes the job, and records a failure if an exception is unwinding the stack. The workers also
  // stop if this process dies.
  ~Job();

  // Runs the next training step. One whose loss, gradient or buffers are not finite changes
  // nothing. Unless `skip_bad_steps` passes over it, it is an Error that names it, after which the
  // job can go on with the next.
  StepResult step(const Arrays& feeds, const StepOptions& options = {});

  // Runs `steps` more steps on data that the workers read themselves, and reports each as it ends.
  // Files that do not suit the plan are refused before any step. The workers wait for `report`,
  // which may call this job; if it throws, the job goes on from that step. They do not wait for
  // `watch`, which may not. Steps that are done again after a restart are not told again.
  void fit(const data::Dataset& dataset, int64_t steps,
           const std::function<void(const StepResult&)>& report = {},
           const std::function<void(const StepResult&)>& watch = {});

  // Any tensors of the graph, by default those given to `plan`, with dropout off and the present
  // parameters. Only the inputs that they depend on need feeds. Changes nothing.
  std::vector<Array> evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs = {});

  // Like `evaluate`, for any number of samples, each counted once. Every output's first dimension
  // must be the batch, and has a row for each sample in the result.
  std::vector<Array> predict(const Arrays& samples, const std::vector<Tensor>& outputs = {});

  // The next step's gradients, before clipping, by their parameters' names. Changes nothing.
  Arrays gradients(const Arrays& feeds);

  // The tensors that were given to `plan`, in that order, as the next step would compute them.
  // Changes nothing.
  std::vector<Array> outputs(const Arrays& feeds);

  // Whole parameters and buffers.
  Arrays parameters();
  Array parameter(const std::string& name);
  // Overwrites the parameters and buffers that `values` names.
  void set_parameters(const Arrays& values);
  // What exporting the parameters needs, as JSON text: where the model came from, and the
  // tokenizer, chat templates and stop tokens that it has trained with. Empty if it cannot be
  // exported.
  std::string provenance();

  // Writes a checkpoint folder: parameters, buffers, the optimizer's state and the step. It
  // atomically replaces a checkpoint that is there; a folder that holds other things is a
  // ValueError.
  void save(const std::filesystem::path& folder);
  // Saves a checkpoint among those of the job's `out`, and returns its folder.
  std::filesystem::path checkpoint();
  // Loads a checkpoint of any layout, or the newest checkpoint of a run's folder. One that is
  // damaged or does not suit the graph is a ValueError, and changes nothing. A run saves the loaded
  // state at once, and resumes from that and not from its later checkpoints.
  void load(const std::filesystem::path& folder);
  // Loads only a checkpoint's parameters and buffers; the step and the optimizer's state stay.
  void load_parameters(const std::filesystem::path& folder);

  int64_t steps_done() const;
  // The workers' process ids, by rank.
  std::vector<int64_t> worker_pids() const;

  // Stops the workers and waits for them, unless they have gone. A job with an `out` first saves
  // what has changed, and a failure to is an Error. A call that another thread is making throws an
  // Error, and so does every later one.
  void close(Ending ending = Ending::kDone, const std::string& why = "");
  // Whether the workers have been stopped, by `close` or after a failure.
  bool closed() const;

 private:
  struct State;
  friend Job launch(const Plan& plan, const LaunchOptions& options);
  explicit Job(std::unique_ptr<State> state);
  State& state() const;

  std::unique_ptr<State> state_;
};

// Starts the workers, and returns when they have compiled the plan and hold its parameters. A plan
// that asks for no kind of device gets GPUs on a host that has any, or is refused with the cause.
Job launch(const Plan& plan, const LaunchOptions& options = {});

}  // namespace shardwright
