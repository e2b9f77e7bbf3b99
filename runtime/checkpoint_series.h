// The checkpoints of a run, as `step-N` folders. One appears, and goes, by one rename.
#pragma once

#include <filesystem>
#include <vector>

#include "runtime/checkpoint.h"

namespace shardwright::internal {

// Those that have a manifest, the highest step first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& out);

// A folder for `save_rank`, with a new name, so that a rank that has been given up for dead cannot
// write into a later save. It is not made.
std::filesystem::path draft_folder(const std::filesystem::path& out);

// Commits the draft as the checkpoint of its step, in place of any other, and returns that.
std::filesystem::path publish_checkpoint(const std::filesystem::path& out,
                                         const std::filesystem::path& draft, int ranks,
                                         const RunState& state);

// Removes all but `newest` and the `keep` - 1 others of the highest steps.
void prune_checkpoints(const std::filesystem::path& out, const std::filesystem::path& newest,
                       int64_t keep);

// Renames one to `damaged-step-N`, which nothing reads or removes.
void set_checkpoint_aside(const std::filesystem::path& checkpoint);

// Removes what saves and removals have left unfinished, as far as it can.
void sweep_checkpoints(const std::filesystem::path& out);

}  // namespace shardwright::internal
