#include "launcher/run/resume.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "launcher/os/process.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/io.h"
#include "runtime/checkpoint/series.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStartAfresh =
    "To start afresh, choose another --out, or remove the run's whole folder";

// Returns the evidence that a run with no checkpoint once had one.
std::vector<std::string> traces_of_checkpoints(const fs::path& out) {
  std::vector<std::string> traces;
  for (const std::string& name : checkpoints_aside(out))
    traces.push_back(fmt::format("it has checkpoints/{}", name));
  const fs::path path = out / "status.json";
  if (!is_stored(path)) return traces;
  const StoredFile file(path);
  const auto status = nlohmann::json::parse(file.read(0, file.size()), nullptr, false);
  if (status.contains("checkpoint_step") && status["checkpoint_step"].is_number_integer()) {
    const int64_t step = status["checkpoint_step"];
    traces.push_back(
        fmt::format("its status.json names a checkpoint of step {}, and \"{}\" is gone", step,
                    checkpoint_folder(out, step).string()));
  }
  return traces;
}

// Returns nothing only for a run that has never saved.
std::optional<RunState> state_of(const fs::path& out, const CheckpointChoice& choice) {
  if (choice.folder) return choice.state;
  if (!choice.passed_over.empty()) {
    throw Error(fmt::format("no checkpoint of the run is sound:{}\nMend one. {}.",
                            list_faults(choice.passed_over), kStartAfresh));
  }
  const std::vector<std::string> traces = traces_of_checkpoints(out);
  if (traces.empty()) return std::nullopt;
  throw ValueError(fmt::format(
      "the run \"{}\" has no checkpoint to resume from, but it had one: {}. Put a checkpoint back "
      "as checkpoints/step-N. {}.",
      out.string(), fmt::join(traces, "; "), kStartAfresh));
}

// Has the ranks load the checkpoint, and returns the damage that they find, or "". One host may see
// a stale or partial copy of a shared folder, so a rank is believed only if the file that it names
// is damaged here too.
std::string fault_in_loading(const fs::path& folder, Checkpoint& checkpoint, const PlanData& plan,
                             const std::function<void()>& load) {
  try {
    load();
    return "";
  } catch (const ValueError& error) {
    const std::string_view reported = error.what();
    checkpoint.require_finite(untrained_names(plan));
    std::string why = damage_in(checkpoint, [&](const std::string& file) {
      return reported.find(file) != std::string_view::npos;
    });
    if (!why.empty()) return why;
    throw Error(fmt::format("a worker cannot load \"{}\", though the coordinator can read it: {}",
                            folder.string(), reported));
  }
}

}  // namespace

std::optional<RunState> newest_state(const fs::path& out) {
  return state_of(out, choose_checkpoint(out));
}

std::optional<RunState> resume_newest(const fs::path& out, Coordinator& coordinator,
                                      const PlanData& plan) {
  settle_checkpoints(out);
  const CheckpointChoice choice =
      choose_checkpoint(out, [&](const fs::path& folder, Checkpoint& checkpoint) {
        require_suitable(folder, checkpoint, plan, /*with_state=*/true);
        return fault_in_loading(folder, checkpoint, plan, [&] { coordinator.resume(folder); });
      });
  std::optional<RunState> state = state_of(out, choice);
  for (const Unsound& unsound : choice.passed_over) {
    warn(unsound.why + ". That checkpoint is set aside, for an earlier one.");
    set_checkpoint_aside(unsound.folder);
  }
  return state;
}

LoadedCheckpoint load_checkpoint(const fs::path& folder, Coordinator& coordinator,
                                 const PlanData& plan, bool with_state) {
  std::optional<RunState> loaded;
  const fs::path found =
      find_checkpoint(folder, warn, [&](const fs::path& one, Checkpoint& checkpoint) {
        require_suitable(one, checkpoint, plan, with_state);
        // Ranks that load only the parameters do not read the optimizer's state, so the checks that
        // a resume makes are done here.
        if (!with_state) {
          checkpoint.require_finite(untrained_names(plan));
          return damage_in(checkpoint);
        }
        std::string why =
            fault_in_loading(one, checkpoint, plan, [&] { coordinator.restore(one, true); });
        if (why.empty()) loaded = checkpoint.state();
        return why;
      });
  if (loaded) return {found, *loaded};
  const Checkpoint checkpoint(found);
  checkpoint.verify_manifest();
  require_suitable(found, checkpoint, plan, with_state);
  coordinator.restore(found, with_state);
  return {found, checkpoint.state()};
}

}  // namespace shardwright::internal
