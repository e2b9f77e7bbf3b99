// Checkpoints in a folder that the user names: replacing one, finding one, and matching it with a
// plan.
#pragma once

#include <filesystem>

#include "core/io/files.h"
#include "parallel/plan/plan_data.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/series.h"

namespace shardwright::internal {

// A checkpoint that is saved in a subfolder, and then takes the place of the folder's. After a
// crash at any point, the folder holds the old one or the new one. No other file is touched.
class CheckpointDraft {
 public:
  // Makes the folder. It throws a ValueError if the folder holds other files and no checkpoint, or
  // if another draft is open in it.
  explicit CheckpointDraft(const std::filesystem::path& folder);
  CheckpointDraft(const CheckpointDraft&) = delete;
  CheckpointDraft& operator=(const CheckpointDraft&) = delete;
  ~CheckpointDraft();

  // The folder to give to `save_rank`.
  const std::filesystem::path& path() const { return draft_; }

  // A state that is not finite is a ValueError if it would replace one that is.
  void commit(int ranks, const RunState& state);

 private:
  std::filesystem::path folder_;
  std::filesystem::path draft_;
  FileHandle lock_;
};

using Warn = std::function<void(std::string_view)>;

// Returns the absolute path of the folder if it is a checkpoint. For a run's folder, it returns the
// checkpoint that a resume would take, which it reads whole to be sure, and it calls `warn` for
// each checkpoint that it skips. Anything else is a ValueError.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder, const Warn& warn = {});
// Finds a checkpoint, but lets `fault_of` judge each one of a run instead of reading it whole.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder, const Warn& warn,
                                      const FaultOf& fault_of);
// Finds a checkpoint by the manifests alone, for the quick checks before a job starts.
inline std::filesystem::path likely_checkpoint(const std::filesystem::path& folder) {
  return find_checkpoint(folder, {}, {});
}

// Throws a ValueError unless the checkpoint has just the plan's parameters, in their shapes. With
// `with_state` it must also have all the state of the plan's optimizer.
void require_suitable(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                      const PlanData& plan, bool with_state);

}  // namespace shardwright::internal
