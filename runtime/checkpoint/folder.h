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
  // Makes the folder. One that holds other things and no checkpoint is a ValueError, and so is one
  // that another draft is open in.
  explicit CheckpointDraft(const std::filesystem::path& folder);
  CheckpointDraft(const CheckpointDraft&) = delete;
  CheckpointDraft& operator=(const CheckpointDraft&) = delete;
  ~CheckpointDraft();

  // For `save_rank`.
  const std::filesystem::path& path() const { return draft_; }

  // A state that is not finite is a ValueError if it would replace one that is.
  void commit(int ranks, const RunState& state);

 private:
  std::filesystem::path folder_;
  std::filesystem::path draft_;
  FileHandle lock_;
};

using Warn = std::function<void(std::string_view)>;

// The absolute path of the folder if it is a checkpoint. For a run's folder, it is that of the
// checkpoint that a resume would take, which this reads whole to be sure, and `warn` hears of each
// that is passed over. Anything else is a ValueError.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder, const Warn& warn = {});
// The same, where `fault_of` judges each checkpoint of a run in place of that reading.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder, const Warn& warn,
                                      const FaultOf& fault_of);
// The same by the manifests alone, for the checks before a job starts.
inline std::filesystem::path likely_checkpoint(const std::filesystem::path& folder) {
  return find_checkpoint(folder, {}, {});
}

// Throws a ValueError unless the checkpoint has just the plan's parameters, in their shapes. With
// `with_state` it must also have all the state of the plan's optimizer.
void require_suitable(const std::filesystem::path& folder, const Checkpoint& checkpoint,
                      const PlanData& plan, bool with_state);

}  // namespace shardwright::internal
