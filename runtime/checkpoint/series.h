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

// Those of the run's present line, sound or not, the highest step first. It is an Error if they
// cannot be listed.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& out);

// A folder for `save_rank`, with a new name, so that a rank that has been given up for dead cannot
// write into a later save. It is not made.
std::filesystem::path draft_folder(const std::filesystem::path& out);

// Commits the draft as the checkpoint of its step, in place of any other, and returns that. A state
// that is not finite is an Error, and changes nothing. `starts_line` says that the state was loaded
// and not trained to, so later checkpoints are of an abandoned line. They become
// `abandoned-step-N`, which no resume reads and nothing removes.
std::filesystem::path publish_checkpoint(const std::filesystem::path& out,
                                         const std::filesystem::path& draft, int ranks,
                                         const RunState& state, bool starts_line = false);

// Keeps the newest two timed checkpoints, and the newest `keep_last` others, or all if that is 0.
// One that cannot be opened is neither counted nor removed.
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

// What `Checkpoint::verify` finds, or "".
std::string damage_in(Checkpoint& checkpoint,
                      const std::function<bool(const std::string&)>& chosen = nullptr);

// An indented line for each.
std::string list_faults(const std::vector<Unsound>& unsound);

// The newest checkpoint whose manifest is sound, that was not saved as not finite, and of which
// `fault_of` returns "". It changes no file. If any is of a later format, it throws LaterFormat.
CheckpointChoice choose_checkpoint(const std::filesystem::path& out, const FaultOf& fault_of = {});

// The names of the checkpoints that were set aside as damaged or abandoned.
std::vector<std::string> checkpoints_aside(const std::filesystem::path& out);

// Renames one to `damaged-step-N`, which nothing reads or removes.
void set_checkpoint_aside(const std::filesystem::path& checkpoint);

// Gives a save that was committed, and then cut short, its own name.
void settle_checkpoints(const std::filesystem::path& out);

// Removes what saves and removals have left unfinished, as far as it can.
void sweep_checkpoints(const std::filesystem::path& out);

}  // namespace shardwright::internal
