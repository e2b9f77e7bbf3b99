// The checkpoints of a run, as `step-N` folders. They come and go by plain renames, which is all
// that network file systems offer.
//
// A draft whose step has no folder yet is renamed into place. Any other is first renamed to
// `incoming-step-N`, or to `rollback-step-N` if it starts a line of training. That rename commits
// it: from then on readers take it for `step-N`, and after a rollback they ignore every later step.
// What it displaces is then moved away, and it takes its own name last. So a crash between any two
// calls leaves the run as it was before the save, or as it is after.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

// Lists the checkpoints of the run's current line of training, sound or not, the highest step
// first. It is an Error if they cannot be listed.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& out);

// Returns a path for `save_rank`, without creating the folder. The name is new each time, so that a
// rank that was presumed dead cannot write into a later save.
std::filesystem::path draft_folder(const std::filesystem::path& out);

// Commits the draft as the checkpoint of its step, in place of any other, and returns its folder. A
// state that is not finite is an Error, and changes nothing. `starts_line` says that the state was
// loaded and not trained to, so later checkpoints are of an abandoned line. They become
// `abandoned-step-N`, which no resume reads and nothing removes.
std::filesystem::path publish_checkpoint(const std::filesystem::path& out,
                                         const std::filesystem::path& draft, int ranks,
                                         const RunState& state, bool starts_line = false);

// Keeps the newest two timed checkpoints, and the newest `keep_last` others, or all if that is 0.
// A checkpoint that cannot be opened is neither counted nor removed.
void prune_checkpoints(const std::filesystem::path& out, int64_t keep_last);

struct Unsound {
  std::filesystem::path folder;
  std::string why;
};

struct CheckpointChoice {
  std::optional<std::filesystem::path> folder;  // Nothing if none is sound.
  RunState state;
  std::vector<Unsound> passed_over;
};

// Says why a checkpoint is not sound, or returns "".
using FaultOf = std::function<std::string(const std::filesystem::path&, Checkpoint&)>;

// Returns the damage that `Checkpoint::verify` finds, or "".
std::string damage_in(Checkpoint& checkpoint,
                      const std::function<bool(const std::string&)>& chosen = nullptr);

// Formats an indented line for each unsound checkpoint.
std::string list_faults(const std::vector<Unsound>& unsound);

// Chooses the newest checkpoint whose manifest is sound, that was not saved as not finite, and of
// which `fault_of` returns "". It changes no file. If any is of a later format, it throws
// LaterFormat.
CheckpointChoice choose_checkpoint(const std::filesystem::path& out, const FaultOf& fault_of = {});

// The names of the checkpoints that were set aside as damaged or abandoned.
std::vector<std::string> checkpoints_aside(const std::filesystem::path& out);

// Renames a checkpoint to `damaged-step-N`, which nothing reads or removes.
void set_checkpoint_aside(const std::filesystem::path& checkpoint);

// Finishes renaming a save that was interrupted after its commit.
void settle_checkpoints(const std::filesystem::path& out);

// Removes what saves and removals have left unfinished, as far as it can.
void sweep_checkpoints(const std::filesystem::path& out);

}  // namespace shardwright::internal
