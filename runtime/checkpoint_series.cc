#include "runtime/checkpoint_series.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "core/files.h"
#include "runtime/checkpoint_manifest.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".draft-";
constexpr std::string_view kStepPrefix = "step-";

fs::path series_of(const fs::path& out) { return checkpoint_folder(out, 0).parent_path(); }

bool names_a_step(const std::string& name) {
  return name.starts_with(kStepPrefix) && name.size() > kStepPrefix.size() &&
         name.find_first_not_of("0123456789", kStepPrefix.size()) == std::string::npos;
}

}  // namespace

std::vector<fs::path> list_checkpoints(const fs::path& out) {
  std::vector<fs::path> found;
  for (const std::string& name : names_in(series_of(out))) {
    if (names_a_step(name) && is_there(series_of(out) / name / kManifestName))
      found.push_back(series_of(out) / name);
  }
  std::ranges::sort(found, std::greater(),
                    [](const fs::path& path) { return std::pair(path.native().size(), path); });
  return found;
}

fs::path draft_folder(const fs::path& out) {
  return series_of(out) / fmt::format("{}{}", kDraftPrefix, random_name());
}

fs::path publish_checkpoint(const fs::path& out, const fs::path& draft, int ranks,
                            const RunState& state) {
  commit_checkpoint(draft, ranks, state);
  fs::path folder = checkpoint_folder(out, state.step);
  std::error_code ignored;
  if (!is_there(folder / kManifestName)) fs::remove_all(folder, ignored);
  if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, folder.c_str(),
                is_there(folder) ? RENAME_EXCHANGE : 0) != 0) {
    throw Error(fmt::format("cannot create \"{}\": {}", folder.string(),
                            std::generic_category().message(errno)));
  }
  sync_folder(series_of(out));
  fs::remove_all(draft, ignored);
  return folder;
}

void prune_checkpoints(const fs::path& out, const fs::path& newest, int64_t keep) {
  for (const fs::path& checkpoint : list_checkpoints(out)) {
    if (checkpoint == newest || --keep > 0) continue;
    const fs::path doomed = draft_folder(out);
    std::error_code error;  // One that cannot go now is tried after the next save.
    fs::rename(checkpoint, doomed, error);
    if (!error) fs::remove_all(doomed, error);
  }
}

void set_checkpoint_aside(const fs::path& checkpoint) {
  fs::path aside = checkpoint.parent_path() / ("damaged-" + checkpoint.filename().string());
  if (is_there(aside)) aside += "-" + random_name();
  move_file(checkpoint, aside);
}

void sweep_checkpoints(const fs::path& out) {
  std::error_code ignored;
  for (const std::string& name : names_in(series_of(out))) {
    if (name.starts_with(kDraftPrefix)) fs::remove_all(series_of(out) / name, ignored);
  }
}

}  // namespace shardwright::internal
