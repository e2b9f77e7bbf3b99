// The one training loop. It owns the step, saving, validation, restarts and the choice of devices;
// `shardwright train` and `Job` are fronts for it.
//
// Workers that read their own data are granted a range of steps, and run it with no word from
// here. A range ends where a save or a validation is scheduled, and is cut short when the clock or
// the outside asks for one. After a fault, new workers go on from the newest checkpoint.
#pragma once

#include <exception>

#include "launcher/job/saver.h"
#include "launcher/job/training_job.h"
#include "launcher/job/validation.h"

namespace shardwright::internal {

struct TrainOptions {
  int64_t last_step = 0;
  bool ends_run = false;  // Its last save is then part of it, so a fault there is restarted too.
  Validation* validation = nullptr;
  int64_t eval_every = 0;  // 0: only before the first step and after the last.
  bool profile = false;
  // Later steps may be under way during these. If one throws, the steps end as soon as they can.
  std::function<void(const StepReport&, const Metrics&)> on_step = {};
  std::function<void(int64_t step, double loss)> on_validation = {};
  std::function<void()> on_new_workers = {};
};

// Used from one thread at a time.
class Trainer {
 public:
  // As Run's. In a run with a folder, the first exception from `poll` lets the call finish, so that
  // the run can be saved; see `interruption`. With no folder, the ranks' logs go to `logs`.
  Trainer(const LaunchEnvironment& environment, const RunSettings& settings,
          std::vector<int> stop_signals, std::function<void()> poll,
          std::filesystem::path logs = {});
  ~Trainer();

  // `stored` is what `check_resumable` gave.
  void begin(TrainingJob job, const std::optional<RunState>& stored);
  // Starts the workers, and brings them to the newest checkpoint, or else to the beginning.
  void start();

  // Later calls of `train` read it.
  void use_data(CheckedData data);
  // Trains until the last step or a request to stop, and starts workers whenever there are none. A
  // step that is not finite, or data that cannot be read, is an Error after which the workers stay,
  // with the sound weights saved.
  void train(const TrainOptions& options);
  // One step on these feeds. A fault is not restarted, since the feeds cannot be had again.
  StepReport step(const Arrays& feeds, std::optional<double> lr);

  // The caller has written to the workers' parameters.
  void note_change();
  // The workers have loaded this checkpoint's weights, and so what those were trained with.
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
  // How many sets of workers it has had. Each needs its own side plans.
  int attempts() const { return attempts_; }
  int64_t steps_done() const { return step_; }
  int64_t updates_done() const { return updates_; }
  // What a checkpoint would record now.
  RunState state() const;
  // The model's record in it, which `models/hf/record.h` describes.
  std::string provenance() const;
  const SaveOutcome& last_saved() const { return saver_.last_saved(); }
  // As in "SIGTERM". Empty if nothing has asked it to stop.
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

  // `run_` polls as it is made, so these three come first.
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

  int64_t step_ = 0;     // The last that was done or passed over.
  int64_t updates_ = 0;  // That the optimizer has made, those of `init_from` included.
  int64_t bad_in_a_row_ = 0;
  // Whether the newest checkpoint and the data are enough to reach this state again.
  bool is_repeatable_ = true;
  bool has_ended_ = false;
};

}  // namespace shardwright::internal
