// When a run saves a checkpoint, and how: in the background where it can, and one at a time.
#pragma once

#include <future>

#include "launcher/run/run.h"
#include "parallel/planned.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

// How a new checkpoint relates to the run's other checkpoints.
enum class Succession : uint8_t {
  kNext,     // It follows them, and the oldest may go.
  kSuspect,  // It comes just before a failure, perhaps with weights that have diverged. All stay.
  kNewLine,  // It was loaded, and the later ones are abandoned.
};

// Used from one thread at a time. A run with no folder is never due. No step may be under way when
// a save begins.
class Saver {
 public:
  explicit Saver(Run& run) : run_(run) {}

  // Call it for each new worker group, which holds nothing that is not in a checkpoint or in the
  // plan.
  void attach(WorkerGroup& worker_group, Coordinator& coordinator, const Planned& planned);
  // Call it before the workers are ended. It first finishes a save that is under way, if they can.
  void detach();
  // Records that the workers' state is that of the run's checkpoint of this step.
  void note_checkpoint(int64_t step);
  // Records that the workers' state or their step has changed.
  void note_change() { ++changes_; }

  // Whether anything has changed since the last save began.
  bool has_news() const { return changes_ != tried_; }
  // Whether a save should begin now: by the count of steps, by the clock, or on request.
  bool is_due(int64_t step) const;

  // Waits for the last save, and starts the next, whose failure is a warning. It also waits for
  // that one if the memory limit leaves no room for a copy.
  void save_in_background(RunState state);
  // `save` and `save_if_changed` wait for the checkpoint, and leave a failure to the caller.
  SaveOutcome save(const RunState& state, Succession succession = Succession::kNext);
  SaveOutcome save_if_changed(const RunState& state, Succession succession = Succession::kNext);

  // Waits for the save that is under way, if there is one.
  SaveOutcome finish();
  // The newest checkpoint that this run has saved or found. Its folder is empty if there is none.
  const SaveOutcome& last_saved() const { return last_saved_; }

 private:
  bool is_scheduled(int64_t step) const;
  void start(const RunState& state, bool in_background, Succession succession);
  SaveOutcome commit(const std::filesystem::path& draft, const RunState& state, bool has_metrics,
                     Succession succession);
  SaveOutcome collect();

  Run& run_;
  WorkerGroup* worker_group_ = nullptr;
  Coordinator* coordinator_ = nullptr;
  bool copies_ = true;  // Whether ranks save from a copy. If not, training waits for each save.
  // The count of changes to the workers' state: now, when the last save began, and when the last
  // successful save began.
  int64_t changes_ = 0;
  int64_t tried_ = 0;
  int64_t saved_ = 0;
  Clock::time_point tried_at_;
  bool tried_by_clock_ = false;
  bool owes_new_line_ = false;  // Whether a kNewLine checkpoint has still to be saved.
  std::future<SaveOutcome> saving_;
  SaveOutcome last_saved_;
};

}  // namespace shardwright::internal
