// The one training loop. It owns the step, saving, validation, restarts and the choice of devices;
// `shardwright train` and `Job` are fronts for it.
//
// Workers that read their own data are granted a range of steps, and run it with no word from here.
// A range ends where a save or a validation is scheduled, and ends early when the clock or a
// request asks for one. After a fault, new workers go on from the newest checkpoint.
//
// From `shardwright train` to a running worker:
//   1. cli/train.cc finds the launch environment: this host, a hostfile or a scheduler's tasks
//      (start/launch_environment.h). cli/check_job.h plans the job and checks its data.
//   2. The Trainer makes a Run (run/run.h), which claims the --out folder and holds a Launcher
//      (start/launcher.h). That opens the coordinator server (rpc/coordinator_server.h).
//   3. For each attempt, the Launcher makes a worker group (rpc/worker_group.h) and starts
//      `shardwright worker` processes under a supervisor (start/supervisor.h), directly, through
//      mpirun or in each task.
//   4. Each worker (worker/worker.h) reads the server's address from job.json, and opens a client
//      stream (rpc/client_stream.h). Commands and reports (proto/worker.proto) cross it in
//      envelopes (rpc/wire.h).
//   5. The Coordinator (job/coordinator.h) sends the plan. Each Rank (worker/rank.h) checks and
//      compiles it, and then runs the steps that it is granted.
#pragma once

#include <exception>

#include "launcher/job/saver.h"
#include "launcher/job/training_job.h"
#include "launcher/job/validation.h"

namespace shardwright::internal {

struct TrainOptions {
  int64_t last_step = 0;
  // If so, `train` also makes the last save, and restarts after a fault in it.
  bool ends_run = false;
  Validation* validation = nullptr;
  int64_t eval_every = 0;  // 0: only before the first step and after the last.
  bool profile = false;
  // Later steps may be under way while these callbacks run. If one throws, the steps end as soon as
  // they can.
  std::function<void(const StepReport&, const Metrics&)> on_step = {};
  std::function<void(int64_t step, double loss)> on_validation = {};
  std::function<void()> on_new_workers = {};
};

// Used from one thread at a time.
class Trainer {
 public:
  // The first four arguments are those of Run. In a run with a folder, the first exception from
  // `poll` lets the call finish, so that the run can be saved; see `interruption`. With no folder,
  // the ranks' logs go to `logs`.
  Trainer(const LaunchEnvironment& environment, const RunSettings& settings,
          std::vector<int> stop_signals, std::function<void()> poll,
          std::filesystem::path logs = {});
  ~Trainer();

  // `stored` is what `check_resumable` gave.
  void begin(TrainingJob job, const std::optional<RunState>& stored);
  // Starts the workers, and brings them to the newest checkpoint, or else to the beginning.
  void start();

  // Sets the data that later calls of `train` read.
  void use_data(CheckedData data);
  // Trains until the last step or a request to stop, and starts workers whenever there are none. A
  // step that is not finite, or data that cannot be read, is an Error after which the workers stay,
  // with the sound weights saved.
  void train(const TrainOptions& options);
  // Runs one step on these feeds. It does not restart after a fault, since the earlier feeds cannot
  // be had again.
  StepReport step(const Arrays& feeds, std::optional<double> lr);

  // Call it after writing to the workers' parameters.
  void note_change();
  // Call it after the workers have loaded this checkpoint's weights, to take over its record of
  // what they were trained with.
  void note_weights_of(const RunState& stored);
  // Continues from a checkpoint, which in a run starts a new line of training.
  void load(const std::filesystem::path& folder);
  // Saves among the run's checkpoints, and returns that one.
  std::filesystem::path checkpoint();
  void save_if_due();
  // Saves what has changed if the workers can, ends them, and records how the run ended. If that
  // save fails, so does the run, and this throws.
  void end(RunPhase phase, const std::string& why = "");

  Run& run() { return run_; }
  const Plan& plan() const { return job_->plan; }
  WorkerGroup& worker_group() { return *worker_group_; }
  Coordinator& coordinator() { return *coordinator_; }
  // How many worker groups it has had. Each needs its own evaluation plans.
  int attempts() const { return attempts_; }
  int64_t steps_done() const { return step_; }
  int64_t updates_done() const { return updates_; }
  // What a checkpoint would record now.
  RunState state() const;
  // The model's record in `state()`, which models/hf/record.h describes.
  std::string provenance() const;
  const SaveOutcome& last_saved() const { return saver_.last_saved(); }
  // What has asked the run to stop, as in "SIGTERM", or empty if nothing has.
  std::string stopped_by() { return run_.requests().stopped_by(); }
  // What `poll` has thrown, if the trainer has held it back.
  std::exception_ptr interruption() const { return interruption_; }
  // Why the workers can do no more, if they cannot.
  std::optional<std::string> failure();

 private:
  void poll(const std::function<void()>& callers);
  void through_faults(const std::function<void()>& work);
  void start_workers();
  void end_workers();
  void recover(const Fault& fault);
  void plan_again(int usable, const std::string& fault);
  void back_off();

  void note_training_data();
  void run_steps(const TrainOptions& options);
  void run_grant(const TrainOptions& options);
  bool must_stop();
  Metrics record(const StepReport& report, std::optional<double> val_loss = std::nullopt);
  bool may_skip() const { return bad_in_a_row_ < run_.settings().skip_bad_steps; }
  [[noreturn]] void refuse_bad_step(const StepReport& report, const std::string& advice);
  std::string save_what_is_sound();
  void save_before_ending();

  // The constructor of `run_` polls, which uses these three members, so they come first.
  std::exception_ptr interruption_;
  Clock::time_point interrupted_at_;
  bool is_running_ = false;
  Run run_;
  Saver saver_;
  std::filesystem::path logs_;
  std::optional<TrainingJob> job_;
  std::optional<CheckedData> data_;
  bool is_data_in_provenance_ = false;

  WorkerGroup* worker_group_ = nullptr;
  std::optional<Coordinator> coordinator_;
  bool workers_have_data_ = false;
  int attempts_ = 0;
  int wanted_devices_ = 0;
  int usable_devices_ = 0;
  int restarts_ = 0;
  Seconds pause_ = {};

  int64_t step_ = 0;     // The last step that was run or skipped.
  int64_t updates_ = 0;  // The optimizer's updates, those of `init_from` included.
  int64_t bad_in_a_row_ = 0;
  // Whether the newest checkpoint and the data are enough to reach this state again.
  bool is_repeatable_ = true;
  bool has_ended_ = false;
};

}  // namespace shardwright::internal
