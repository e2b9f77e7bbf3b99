#include "runtime/checkpoint/folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "core/base/error.h"
#include "core/graph/ir.h"
#include "runtime/checkpoint/finite.h"
#include "runtime/checkpoint/io.h"
#include "runtime/checkpoint/manifest.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftName = ".saving";

fs::path absolute_folder(const fs::path& folder) {
  if (folder.empty() || folder.native().find('\0') != std::string::npos)
    throw ValueError("the name of a checkpoint's folder must not be empty, or hold a zero byte");
  return fs::absolute(folder);
}

bool matches(const char* pattern, const std::string& name) {
  return fnmatch(pattern, name.c_str(), 0) == 0;
}

void require_checkpoint_or_nothing(const fs::path& folder) {
  constexpr std::string_view kAdvice = "Save to a new or empty folder, or over a checkpoint.";
  const std::set<std::string> names = stored_names(folder);
  if (names.contains(std::string(kManifestName))) {
    try {
      Checkpoint(folder).verify_manifest();
      return;
    } catch (const ValueError& error) {
      throw ValueError(fmt::format("{}. {}", error.what(), kAdvice));
    }
  }
  // A first save that was interrupted leaves its draft, and perhaps some of the files from it.
  const bool was_interrupted = names.contains(std::string(kDraftName));
  for (const std::string& name : names) {
    if (was_interrupted &&
        (name == kDraftName || matches("rank-*.safetensors", name) || matches("index*.bin", name)))
      continue;
    refuse_file(folder, fmt::format("holds \"{}\" and is not a checkpoint. {}", name, kAdvice));
  }
}

// Picks a free name: "rank-00000-0.safetensors", or else "rank-00000-0.1.safetensors" and so on.
std::string free_name(const fs::path& folder, const fs::path& wanted) {
  std::string name = wanted;
  for (int copy = 1; is_stored(folder / name); ++copy)
    name = fmt::format("{}.{}{}", wanted.stem().string(), copy, wanted.extension().string());
  return name;
}

// All of a checkpoint's files but its manifest.
std::set<std::string> files_of(const fs::path& folder) {
  const proto::Manifest manifest = read_manifest(folder / kManifestName);
  std::set<std::string> names;
  for (const proto::Manifest::File& file : manifest.files()) names.insert(file.name());
  if (!manifest.index().empty()) names.insert(manifest.index());
  return names;
}

}  // namespace

CheckpointDraft::CheckpointDraft(const fs::path& folder)
    : folder_(absolute_folder(folder)), draft_(folder_ / kDraftName) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) refuse_file(folder_, "cannot be made a folder: " + error.message());
  lock_ = FileHandle(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (lock_.number() < 0)
    refuse_file(folder_, "cannot be opened: " + std::generic_category().message(errno));
  // Any other failure means that the file system has no locks.
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse_file(folder_, "is being saved to by another job");
  require_checkpoint_or_nothing(folder_);
  fs::remove_all(draft_, error);
  if (!error) fs::create_directory(draft_, error);
  if (error) refuse_file(folder_, "cannot be written in: " + error.message());
}

CheckpointDraft::~CheckpointDraft() {
  std::error_code ignored;
  fs::remove_all(draft_, ignored);
  flock(lock_.number(), LOCK_UN);  // A child that was forked meanwhile shares the descriptor.
}

// The new files join the old under names of their own, and then one rename changes the manifest.
void CheckpointDraft::commit(int ranks, const RunState& state) {
  proto::Manifest manifest = gather_manifest(draft_, ranks, state);
  std::set<std::string> old;
  if (is_stored(folder_ / kManifestName)) {
    if (!manifest.not_finite().empty() && Checkpoint(folder_).not_finite().empty()) {
      throw ValueError(fmt::format(
          "\"{}\" is not finite, so this state does not replace the checkpoint in \"{}\". To "
          "look into it, save it to a new folder.",
          manifest.not_finite(), folder_.string()));
    }
    old = files_of(folder_);
  }
  for (proto::Manifest::File& file : *manifest.mutable_files()) {
    const std::string name = free_name(folder_, file.name());
    move_file(draft_ / file.name(), folder_ / name);
    file.set_name(name);
    old.erase(name);
  }
  const std::string index = free_name(folder_, kIndexName);
  old.erase(index);
  manifest.set_index(index);
  write_manifest(draft_, std::move(manifest));
  move_file(draft_ / index, folder_ / index);
  sync_folder(folder_);
  move_file(draft_ / kManifestName, folder_ / kManifestName);
  sync_folder(folder_);
  sync_folder(folder_ / "..");
  std::error_code ignored;
  for (const std::string& name : old) fs::remove(folder_ / name, ignored);
}

fs::path find_checkpoint(const fs::path& folder, const Warn& warn) {
  return find_checkpoint(folder, warn, [](const fs::path&, Checkpoint& checkpoint) {
    checkpoint.require_finite(stateless_names(checkpoint));
    return damage_in(checkpoint);
  });
}

fs::path find_checkpoint(const fs::path& folder, const Warn& warn, const FaultOf& fault_of) {
  fs::path path = absolute_folder(folder);
  if (is_stored(path / kManifestName)) return path;
  const CheckpointChoice choice = choose_checkpoint(path, fault_of);
  if (choice.folder) {
    for (const Unsound& unsound : choice.passed_over) {
      if (warn) warn(unsound.why + ". That checkpoint is passed over, for an earlier one.");
    }
    return *choice.folder;
  }
  if (!choice.passed_over.empty())
    refuse_file(path, "has no sound checkpoint:" + list_faults(choice.passed_over));
  refuse_file(path, !is_there(path)
                        ? "does not exist"
                        : "is neither a checkpoint's folder, which has a manifest.json, "
                          "nor that of a run that has saved one");
}

void require_suitable(const fs::path& folder, const Checkpoint& checkpoint, const PlanData& plan,
                      bool with_state) {
  const auto refuse = [&](const std::string& why) {
    throw ValueError(
        fmt::format("the checkpoint \"{}\" does not suit this job: {}", folder.string(), why));
  };
  std::set<std::string_view> wanted;
  const auto check = [&](const Port& port) {
    wanted.insert(port.name);
    const TensorType type{port.dtype, global_shape(port.layout)};
    const auto stored = checkpoint.tensors().find(port.name);
    if (stored == checkpoint.tensors().end()) {
      refuse(port.kind == PortKind::kParameter
                 ? fmt::format("it lacks the parameter \"{}\"", port.name)
                 : fmt::format("it lacks the optimizer's \"{}\", so training cannot go on from it. "
                               "load_parameters takes its parameters alone.",
                               port.name));
    }
    const bool converts = is_float(type.dtype) && is_float(stored->second.dtype);
    if (stored->second.shape != type.shape || (!converts && stored->second.dtype != type.dtype)) {
      refuse(fmt::format("it holds \"{}\" as {}, and the job as {}", port.name,
                         describe(stored->second), describe(type)));
    }
  };
  const auto check_all = [&](PortKind kind) {
    for (const Stage& stage : plan.stages) {
      for (const Port& port : stage.ports) {
        if (port.kind == kind) check(port);
      }
    }
  };
  check_all(PortKind::kParameter);
  for (const auto& [name, type] : checkpoint.tensors()) {
    if (!is_state_name(name) && !wanted.contains(name))
      refuse(fmt::format("it holds the parameter \"{}\", which the graph lacks", name));
  }
  if (!with_state) return;
  check_all(PortKind::kState);
  if (!checkpoint.not_finite().empty())
    refuse(fmt::format("its \"{}\" is not finite, so training cannot go on from it",
                       checkpoint.not_finite()));
  constexpr int64_t kMostSteps = int64_t{1} << 40;
  if (checkpoint.state().step < 0 || checkpoint.state().step > kMostSteps)
    refuse(fmt::format("its step, {}, is out of range", checkpoint.state().step));
  if (checkpoint.state().updates < 0 || checkpoint.state().updates > kMostSteps)
    refuse(fmt::format("its count of updates, {}, is out of range", checkpoint.state().updates));
}

}  // namespace shardwright::internal
