// Checkpoints in a folder that the user names: replacing one, finding one, and matching it with a
// plan.
#pragma once

#include <filesystem>

#include "core/files.h"
#include "parallel/plan_data.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {

// A checkpoint that is saved in a subfolder, and then takes the place of the folder's. After a
// crash at any point, the folder holds the old one or the new one. No other file is touched.
class CheckpointDraft {
 public:
  // Makes the folder. One that holds other things and no checkpoint is a ValueError, and so is one
  // that another draft is open in.
  explicit CheckpointDraft(const std::filesystem::path& folder);
  CheckpointDraft(const CheckpointDraft&) = delete;
  CheckpointDraft& operator=(const CheckpointDraft&) = delete;
  ~CheckpointDraft();

  // For `save_rank`.
  const std::filesystem::path& path() const { return draft_; }

  void commit(int ranks, const RunState& state);

 private:
  std::filesystem::path folder_;
  std::filesystem::path draft_;
  FileHandle lock_;
};

// The absolute path of the folder if it is a checkpoint, or of the newest one of a run's folder.
// Anything else is a ValueError.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder);

// Throws a ValueError unless the checkpoint has just the plan's parameters, in their shapes. With
// `with_state` it must also have all the state of the plan's optimizer.
void require_suitable(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                      const PlanData& plan, bool with_state);

}  // namespace shardwright::internal
