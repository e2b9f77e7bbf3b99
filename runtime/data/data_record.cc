// What a checkpoint records of its data, and how a resume compares that with the data it is given.
//
// The files are taken in order and divided into at most 128 groups, so the record stays small. Each
// group has a hash of its files' contents, one of their paths, one of their inode numbers, and
// their newest modification time. Paths and times never make data differ on their own, since data
// may be copied or moved. They tell which file of a group has changed, and show a write to a large
// file that the sampled blocks missed.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "core/io/running_hash.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {
namespace {

using Kind = DataDifference::Kind;
using Numbers = std::vector<int64_t>;
using Files = std::vector<const DataFile*>;

constexpr int64_t kMostGroups = 128;
// Where format version 1 has the hash of the arrays of floats.
constexpr const char* kVersion1FloatHash = "float_data_hash";

Files files_of(const DataSource& source) {
  if (const auto* tokens = std::get_if<DataOptions>(&source)) return files_in(*tokens->corpus);
  Files files;
  for (const ArrayInput& input : std::get<ArrayOptions>(source).inputs)
    files.push_back(&input.file.value());
  return files;
}

std::span<const DataFile* const> group_of(const Files& files, int64_t group) {
  const int64_t count = std::ssize(files);
  const int64_t groups = std::min(count, kMostGroups);
  return {files.begin() + count * group / groups, files.begin() + count * (group + 1) / groups};
}

std::string name_of(std::span<const DataFile* const> files) {
  if (files.empty()) return "no file";
  if (files.size() == 1) return fmt::format("\"{}\"", files[0]->path);
  if (files.size() == 2) return fmt::format("\"{}\" and \"{}\"", files[0]->path, files[1]->path);
  return fmt::format("the {} files from \"{}\" to \"{}\"", files.size(), files.front()->path,
                     files.back()->path);
}

uint64_t seed_of(const DataSource& source) {
  return std::visit([](const auto& options) { return options.seed; }, source);
}

Attrs record_of(const CheckedData& data) {
  const Files files = files_of(data.source);
  Numbers contents, paths, inodes, newest;
  for (int64_t group = 0; group < std::min(std::ssize(files), kMostGroups); ++group) {
    RunningHash content, path, inode;
    newest.push_back(std::numeric_limits<int64_t>::min());
    for (const DataFile* file : group_of(files, group)) {
      content.add(file->hash);
      path.add(file->path);
      inode.add(file->inode);
      newest.back() = std::max(newest.back(), file->modified);
    }
    contents.push_back(static_cast<int64_t>(content.value()));
    paths.push_back(static_cast<int64_t>(path.value()));
    inodes.push_back(static_cast<int64_t>(inode.value()));
  }
  const auto* arrays = std::get_if<ArrayOptions>(&data.source);
  RunningHash given;
  if (const auto* tokens = std::get_if<DataOptions>(&data.source)) {
    for (const std::string& path : tokens->paths) given.add(path);
  } else {
    for (const DataFile* file : files) given.add(file->path);
  }
  Attrs record = {{"given", static_cast<int64_t>(given.value())},
                  {"batch", data.batch},
                  {"seed", std::to_string(seed_of(data.source))},
                  {"shuffle", arrays == nullptr || arrays->shuffle},
                  {"name", name_of(files)},
                  {"files", int64_t{std::ssize(files)}},
                  {"contents", contents},
                  {"paths", paths},
                  {"inodes", inodes},
                  {"newest", newest}};
  if (arrays == nullptr) record["samples"] = data.samples_per_epoch;
  if (data.is_small) record["values"] = fmt::format("{:016x}{:016x}", data.hash, data.float_hash);
  return record;
}

template <typename T>
T field(const Attrs& record, const char* name) {
  const auto found = record.find(name);
  const T* value = found == record.end() ? nullptr : std::get_if<T>(&found->second);
  return value != nullptr ? *value : T();
}

struct FileGroup {
  int64_t contents = 0;
  int64_t paths = 0;
  int64_t inodes = 0;
  int64_t newest = 0;
};

std::vector<FileGroup> groups_of(const Attrs& record) {
  const auto contents = field<Numbers>(record, "contents");
  const auto paths = field<Numbers>(record, "paths");
  const auto inodes = field<Numbers>(record, "inodes");
  const auto newest = field<Numbers>(record, "newest");
  std::vector<FileGroup> groups(
      std::min({contents.size(), paths.size(), inodes.size(), newest.size()}));
  for (size_t i = 0; i < groups.size(); ++i)
    groups[i] = {contents[i], paths[i], inodes[i], newest[i]};
  return groups;
}

// The files of a group that has changed, narrowed down by their times where those tell.
std::string name_changed(std::span<const DataFile* const> files, int64_t newest) {
  if (files.size() == 1) return name_of(files);
  Files later;
  std::ranges::copy_if(files, std::back_inserter(later),
                       [&](const DataFile* file) { return file->modified > newest; });
  if (later.size() == 1) return name_of(later);
  return "one or more of " + name_of(later.empty() ? files : later);
}

DataDifference compare_contents(const Attrs& stored, const Attrs& ours, const Files& files) {
  // Small data is the same if its values are, whichever files hold them.
  const auto values = field<std::string>(ours, "values");
  if (!values.empty() && values == field<std::string>(stored, "values")) return {};

  const std::vector<FileGroup> before = groups_of(stored);
  const std::vector<FileGroup> now = groups_of(ours);
  const auto other_data_in = [&](std::span<const DataFile* const> some) {
    return DataDifference{Kind::kOther,
                          fmt::format("it was trained on {}, and this job has other data in {}",
                                      field<std::string>(stored, "name"), name_of(some))};
  };
  const auto changed = [](const std::string& name) {
    return DataDifference{Kind::kChanged, name + " has changed since the checkpoint was saved"};
  };
  if (field<int64_t>(stored, "files") != std::ssize(files) || before.size() != now.size()) {
    return field<int64_t>(stored, "given") == field<int64_t>(ours, "given")
               ? changed("the data in " + name_of(files))
               : other_data_in(files);
  }
  DataDifference found;
  for (int64_t i = 0; i < std::ssize(now); ++i) {
    if (before[i].contents != now[i].contents) {
      if (before[i].paths != now[i].paths) {
        if (found.kind == Kind::kNone) found = other_data_in(group_of(files, i));
        continue;
      }
      // A file that takes the data past the size for whole hashes changes the others' hashes too,
      // so the search goes on for a group with new times.
      found = changed(name_changed(group_of(files, i), before[i].newest));
      if (before[i].newest != now[i].newest) return found;
      continue;
    }
    if (before[i].inodes != now[i].inodes) continue;
    for (const DataFile* file : group_of(files, i)) {
      if (file->sampled_blocks == DataFile::kHashedWhole || !file->was_written ||
          file->modified <= before[i].newest)
        continue;
      return {Kind::kChanged,
              fmt::format("\"{}\" has changed since the checkpoint was saved: it was written to, "
                          "and the data is too large to compare whole. If you know that its "
                          "contents are the same, `touch` it and resume again",
                          file->path)};
    }
  }
  return found;
}

DataDifference compare_order(const Attrs& stored, const Attrs& ours) {
  if (stored.contains("batch") && stored.at("batch") != ours.at("batch")) {
    return {Kind::kOther,
            fmt::format("it has a batch of {}, and this job has {}; with another batch size, its "
                        "place in the data would be lost",
                        field<int64_t>(stored, "batch"), field<int64_t>(ours, "batch"))};
  }
  if (stored.contains("samples") &&
      field<int64_t>(stored, "samples") != field<int64_t>(ours, "samples")) {
    return {Kind::kOther,
            fmt::format("its data made {} samples, and this job's makes {}; with another "
                        "--too-long or --token-dtype, its place in the data would be lost",
                        field<int64_t>(stored, "samples"), field<int64_t>(ours, "samples"))};
  }
  const bool shuffles = field<bool>(ours, "shuffle");
  if (field<bool>(stored, "shuffle") != shuffles) {
    return {Kind::kOther, fmt::format("it has another order of samples: only {} shuffles them",
                                      shuffles ? "this job" : "the checkpoint's run")};
  }
  if (shuffles && field<std::string>(stored, "seed") != field<std::string>(ours, "seed")) {
    return {Kind::kOther,
            fmt::format("it has another order of samples, from seed {}, and this job has seed {}",
                        field<std::string>(stored, "seed"), field<std::string>(ours, "seed"))};
  }
  return {};
}

// In format version 1 only the command recorded its data. It always shuffled, with the run's seed.
DataDifference compare_version_1(const RunState& stored, const CheckedData& data,
                                 const DataPoll& poll) {
  const auto [hash, float_hash] =
      data.is_small ? std::pair(data.hash, data.float_hash) : hash_values(data.source, poll);
  const auto floats = field<std::string>(stored.settings, kVersion1FloatHash);
  if (hash != stored.data_hash ||
      (!floats.empty() && floats != fmt::format("{:016x}", float_hash))) {
    return {Kind::kChanged, fmt::format("the data in {} has changed since the checkpoint was saved",
                                        name_of(files_of(data.source)))};
  }
  Attrs order = {{"seed", std::to_string(stored.seed)}, {"shuffle", true}};
  const auto batch = field<int64_t>(stored.settings, "global_batch");
  if (batch > 0 && data.batch > 0) order["batch"] = batch;
  return compare_order(order, record_of(data));
}

}  // namespace

void record_data(const CheckedData& data, RunState& state) {
  state.data = record_of(data);
  state.data_hash = data.hash;
  state.settings.erase(kVersion1FloatHash);
}

DataDifference compare_data(const RunState& stored, const CheckedData& data, const DataPoll& poll) {
  if (stored.data.empty())
    return stored.data_hash == 0 ? DataDifference() : compare_version_1(stored, data, poll);
  const Attrs ours = record_of(data);
  const DataDifference contents = compare_contents(stored.data, ours, files_of(data.source));
  return contents.kind != Kind::kNone ? contents : compare_order(stored.data, ours);
}

}  // namespace shardwright::internal
