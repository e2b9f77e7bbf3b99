#include "runtime/checkpoint/series.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "core/base/error.h"
#include "core/io/files.h"
#include "runtime/checkpoint/io.h"
#include "runtime/checkpoint/manifest.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraft = ".draft-";
constexpr std::string_view kStep = "step-";
// These prefixes go before a step folder's name.
constexpr std::string_view kIncoming = "incoming-";
constexpr std::string_view kRollback = "rollback-";
constexpr std::string_view kAbandoned = "abandoned-";
constexpr std::string_view kDamaged = "damaged-";

constexpr int64_t kTimedKept = 2;

fs::path series_of(const fs::path& out) { return checkpoint_folder(out, 0).parent_path(); }

// The N of "<prefix>step-N".
std::optional<int64_t> step_in(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix) || !name.substr(prefix.size()).starts_with(kStep))
    return std::nullopt;
  name.remove_prefix(prefix.size() + kStep.size());
  int64_t step = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), step);
  if (error != std::errc() || end != name.data() + name.size() || step < 0) return std::nullopt;
  return step;
}

fs::path prefixed(std::string_view prefix, const fs::path& folder) {
  return folder.parent_path() / fmt::format("{}{}", prefix, folder.filename().string());
}

struct Saved {
  int64_t step = 0;
  fs::path folder;
};

struct Series {
  std::vector<Saved> settled;
  // A save that is committed and does not have its own name yet. Each save first settles the one
  // before, so there is at most one.
  std::optional<Saved> pending;
  bool is_rollback = false;

  bool is_displaced(const Saved& saved) const {
    return pending && (saved.step == pending->step || (is_rollback && saved.step > pending->step));
  }
};

Series read_series(const fs::path& out) {
  Series series;
  for (const std::string& name : stored_names(series_of(out))) {
    const fs::path folder = series_of(out) / name;
    if (const auto step = step_in(name, "")) series.settled.push_back({*step, folder});
    for (const std::string_view prefix : {kIncoming, kRollback}) {
      if (const auto step = step_in(name, prefix)) {
        series.pending = {*step, folder};
        series.is_rollback = prefix == kRollback;
      }
    }
  }
  return series;
}

// NFS may do a rename, lose its answer, try again, and report the failure of the second try.
void move_folder(const fs::path& from, const fs::path& to) {
  try {
    move_file(from, to);
  } catch (const Error&) {
    if (is_stored(from) || !is_stored(to)) throw;
  }
}

void put_aside(std::string_view prefix, const fs::path& folder) {
  fs::path aside = prefixed(prefix, folder);
  if (is_stored(aside)) aside += "-" + random_name();
  move_folder(folder, aside);
}

// A checkpoint is removed by one rename, so that no part of a checkpoint is ever left under a
// step's name.
void discard(const fs::path& out, const fs::path& folder) {
  const fs::path doomed = draft_folder(out);
  move_folder(folder, doomed);
  sync_folder(series_of(out));
  std::error_code ignored;
  fs::remove_all(doomed, ignored);
}

// Whether two checkpoints list the same pieces with the same hashes.
bool hold_the_same(const fs::path& first, const fs::path& second) {
  const auto pieces = [](const fs::path& folder) {
    const StoredFile file(folder / kManifestName);
    std::string text = file.read(0, file.size());
    return text.erase(0, text.find("\n \"tensors\""));
  };
  try {
    const std::string listed = pieces(first);
    return !listed.empty() && listed == pieces(second);
  } catch (const ValueError&) {
    return false;
  }
}

// Returns nothing if the checkpoint cannot be opened.
std::optional<bool> was_timed(const fs::path& folder) {
  try {
    return Checkpoint(folder).state().is_timed;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Version 1 is slow to open, and has no timed checkpoints.
bool is_version_1(const fs::path& folder) {
  const std::optional<ManifestHead> head = read_head(folder / kManifestName);
  return head && head->version == 1;
}

void refuse_later_format(const fs::path& folder) {
  try {
    if (!read_head(folder / kManifestName)) read_manifest(folder / kManifestName);
  } catch (const LaterFormat&) {
    throw;
  } catch (const Error&) {
    return;  // Any other fault matters only if this checkpoint's turn comes.
  }
}

}  // namespace

std::vector<fs::path> list_checkpoints(const fs::path& out) {
  const Series series = read_series(out);
  std::vector<Saved> line = series.settled;
  std::erase_if(line, [&](const Saved& saved) { return series.is_displaced(saved); });
  if (series.pending) line.push_back(*series.pending);
  std::ranges::sort(line, std::greater(), &Saved::step);
  std::vector<fs::path> folders;
  for (const Saved& saved : line) folders.push_back(saved.folder);
  return folders;
}

fs::path draft_folder(const fs::path& out) {
  return series_of(out) / fmt::format("{}{}", kDraft, random_name());
}

// Each phase is synced to the disk before the next begins.
void settle_checkpoints(const fs::path& out) {
  const Series series = read_series(out);
  if (!series.pending) return;
  sync_folder(series_of(out));
  for (const Saved& saved : series.settled) {
    if (!series.is_displaced(saved)) continue;
    if (!series.is_rollback || (saved.step == series.pending->step &&
                                hold_the_same(saved.folder, series.pending->folder))) {
      discard(out, saved.folder);
    } else {
      put_aside(kAbandoned, saved.folder);
    }
  }
  sync_folder(series_of(out));
  move_folder(series.pending->folder, checkpoint_folder(out, series.pending->step));
  sync_folder(series_of(out));
}

fs::path publish_checkpoint(const fs::path& out, const fs::path& draft, int ranks,
                            const RunState& state, bool starts_line) {
  proto::Manifest manifest = gather_manifest(draft, ranks, state);
  if (!manifest.not_finite().empty()) {
    throw Error(fmt::format("\"{}\" is not finite after step {}, so that state is not saved",
                            manifest.not_finite(), state.step));
  }
  settle_checkpoints(out);
  fs::path folder = checkpoint_folder(out, state.step);
  const bool replaces = is_stored(folder);
  if (replaces && state.is_timed && was_timed(folder) == false) manifest.set_is_timed(false);
  write_manifest(draft, std::move(manifest));
  if (starts_line || replaces) {
    move_folder(draft, prefixed(starts_line ? kRollback : kIncoming, folder));
    settle_checkpoints(out);
  } else {
    move_folder(draft, folder);
    sync_folder(series_of(out));
  }
  return folder;
}

void prune_checkpoints(const fs::path& out, int64_t keep_last) {
  int64_t timed = 0;
  int64_t others = 0;
  try {
    for (const fs::path& folder : list_checkpoints(out)) {
      if (keep_last == 0 && is_stored(folder / kManifestName) && is_version_1(folder)) continue;
      const std::optional<bool> is_timed = was_timed(folder);
      if (!is_timed) continue;
      if (*is_timed ? ++timed > kTimedKept : keep_last > 0 && ++others > keep_last)
        discard(out, folder);
    }
  } catch (const Error&) {
    return;  // What cannot go now is tried after the next save.
  }
}

std::string damage_in(Checkpoint& checkpoint,
                      const std::function<bool(const std::string&)>& chosen) {
  try {
    checkpoint.verify(chosen);
    return "";
  } catch (const ValueError& error) {
    return error.what();
  }
}

std::string list_faults(const std::vector<Unsound>& unsound) {
  std::string lines;
  for (const Unsound& one : unsound) lines += "\n  " + one.why;
  return lines;
}

CheckpointChoice choose_checkpoint(const fs::path& out, const FaultOf& fault_of) {
  const std::vector<fs::path> folders = list_checkpoints(out);
  for (const fs::path& folder : folders) refuse_later_format(folder);
  CheckpointChoice choice;
  for (const fs::path& folder : folders) {
    std::optional<Checkpoint> checkpoint;
    std::string why;
    try {
      checkpoint.emplace(folder).verify_manifest();
      checkpoint->tensors();
    } catch (const LaterFormat&) {
      throw;
    } catch (const ValueError& error) {
      why = error.what();
    }
    if (why.empty() && !checkpoint->not_finite().empty()) {
      why = fmt::format("\"{}\" holds values of \"{}\" that are not finite", folder.string(),
                        checkpoint->not_finite());
    }
    if (why.empty() && fault_of) why = fault_of(folder, *checkpoint);
    if (why.empty()) {
      choice.folder = folder;
      choice.state = checkpoint->state();
      break;
    }
    choice.passed_over.push_back({folder, why});
  }
  return choice;
}

std::vector<std::string> checkpoints_aside(const fs::path& out) {
  std::vector<std::string> names;
  for (const std::string& name : stored_names(series_of(out))) {
    if (name.starts_with(kDamaged) || name.starts_with(kAbandoned)) names.push_back(name);
  }
  return names;
}

void set_checkpoint_aside(const fs::path& checkpoint) { put_aside(kDamaged, checkpoint); }

void sweep_checkpoints(const fs::path& out) {
  std::error_code ignored;
  for (const std::string& name : names_in(series_of(out))) {
    if (name.starts_with(kDraft)) fs::remove_all(series_of(out) / name, ignored);
  }
}

}  // namespace shardwright::internal
