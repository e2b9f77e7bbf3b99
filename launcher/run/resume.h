// Which checkpoint a run continues from, and whether it may start without one.
#pragma once

#include <filesystem>
#include <optional>

#include "launcher/job/coordinator.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

// The state of the newest checkpoint whose manifest is sound, or nothing for a run that has never
// saved. It reads no tensor and changes no file. A run that has only traces of checkpoints, or one
// of a later format, is a ValueError. If all are damaged, or one cannot be read just now, that is
// an Error.
std::optional<RunState> newest_state(const std::filesystem::path& out);

// Loads the newest checkpoint that is sound and finite, and returns its state. It names each newer
// one and sets it aside. It refuses as `newest_state` does, and then sets none aside.
std::optional<RunState> resume_newest(const std::filesystem::path& out, Coordinator& coordinator,
                                      const PlanData& plan);

struct LoadedCheckpoint {
  std::filesystem::path folder;
  RunState state;
};

// Loads a checkpoint's folder, or what a resume would take from a run's folder. It changes no file,
// and after a ValueError the ranks hold what they held.
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, Coordinator& coordinator,
                                 const PlanData& plan, bool with_state);

}  // namespace shardwright::internal
