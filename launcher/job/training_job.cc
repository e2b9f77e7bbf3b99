#include "launcher/job/training_job.h"

#include <fmt/format.h>

#include "launcher/job/settings.h"
#include "launcher/run/resume.h"
#include "parallel/planned.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/series.h"

namespace shardwright::internal {
namespace {

void require_loadable(const std::filesystem::path& folder, const Plan& plan) {
  require_suitable(folder, Checkpoint(folder), *PlanAccess::get(plan).data, /*with_state=*/true);
}

}  // namespace

std::optional<RunState> check_resumable(const RunSettings& settings, const TrainingJob& job) {
  if (settings.min_devices > job.plan.devices()) {
    throw ValueError(fmt::format("--min-devices is {}, but the job has only {}",
                                 settings.min_devices, job.plan.devices()));
  }
  std::optional<RunState> stored = settings.out.empty() ? std::nullopt : newest_state(settings.out);
  if (!stored) {
    if (!settings.init_from.empty())
      require_loadable(likely_checkpoint(settings.init_from), job.plan);
    return std::nullopt;
  }
  check_settings(*stored, job.state);
  require_loadable(likely_checkpoint(settings.out), job.plan);
  if (job.steps > 0 && stored->step > job.steps) {
    throw ValueError(
        fmt::format("the run is already at step {}, past --steps {}", stored->step, job.steps));
  }
  return stored;
}

void refuse_other_data(const DataDifference& difference) {
  throw ValueError(fmt::format(
      "the run's checkpoint is of other data: {}. Put the data back, or start a new run from its "
      "weights and optimizer state with --init-from. --skip-bad-steps gets past a bad batch.",
      difference.why));
}

}  // namespace shardwright::internal
