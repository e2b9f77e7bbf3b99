#include "launcher/command/run_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files.h"
#include "launcher/command/model_job.h"
#include "parallel/plan_proto.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kJobFile = "job.json";
constexpr const char* kStatusFile = "status.json";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kPlanFile = "plan.bin";
constexpr const char* kPlanTextFile = "plan.txt";
constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kLogs = "logs";

// The job file is last, since it is the claim.
constexpr std::array kRunFiles = {kMetricsFile,  kCheckpoints, kStatusFile,
                                  kPlanTextFile, kPlanFile,    kJobFile};

void write_all(const FileHandle& file, std::string_view bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(file.number(), bytes.data(), bytes.size()));
    if (written < 0) throw_errno("cannot write " + path.string());
    bytes.remove_prefix(written);
  }
}

FileHandle claim(const fs::path& out) {
  require_no_run(out);
  std::error_code error;
  fs::create_directories(out, error);
  if (error) {
    throw ValueError(fmt::format("cannot make --out {}: {}", out.string(), error.message()));
  }
  try {
    return open_file(out / kJobFile, O_WRONLY | O_CREAT | O_EXCL, 0600);
  } catch (const Error& failure) {
    require_no_run(out);
    throw ValueError(failure.what());
  }
}

}  // namespace

void require_no_run(const fs::path& out) {
  std::error_code ignored;  // `claim` names whatever stops the folder from being used.
  if (fs::exists(out, ignored) && !fs::is_directory(out)) {
    throw ValueError(fmt::format("--out {} is not a folder", out.string()));
  }
  for (const char* name : kRunFiles) {
    if (!fs::exists(fs::symlink_status(out / name, ignored))) continue;
    throw ValueError(
        fmt::format("--out {} already holds a run (it has {}). Choose another, or remove that one.",
                    out.string(), name));
  }
}

RunFolder::RunFolder(fs::path out, const Endpoint& endpoint, const Plan& plan,
                     std::string_view status)
    : out_(std::move(out)) {
  const FileHandle job_file = claim(out_);
  try {
    const nlohmann::ordered_json job = {
        {"version", kRunFormatVersion}, {"address", endpoint.address}, {"token", endpoint.token}};
    write_all(job_file, job.dump(2) + "\n", out_ / kJobFile);
    metrics_ = open_file(out_ / kMetricsFile, O_WRONLY | O_CREAT | O_APPEND);
    flock(metrics_.number(), LOCK_EX);
    write_status(status);
    write_atomically(out_ / kPlanFile, serialize_plan(data_of(plan)));
    write_atomically(out_ / kPlanTextFile, plan.to_string());
    fs::create_directory(out_ / kCheckpoints);
    fs::create_directory(logs());
  } catch (const std::exception& error) {
    std::error_code ignored;
    for (const char* name : kRunFiles) fs::remove(out_ / name, ignored);
    throw ValueError(error.what());
  }
}

fs::path RunFolder::logs() const { return out_ / kLogs; }

void RunFolder::add_metrics(std::string_view line) {
  write_all(metrics_, fmt::format("{}\n", line), out_ / kMetricsFile);
}

void RunFolder::write_profile(std::string_view rows) {
  write_atomically(out_ / "profile.json", fmt::format("{}\n", rows));
}

void RunFolder::write_status(std::string_view status) {
  write_atomically(out_ / kStatusFile, fmt::format("{}\n", status));
}

StoredRun read_run(const fs::path& out) {
  std::error_code ignored;
  for (const char* name : {kStatusFile, kMetricsFile}) {
    if (fs::exists(out / name, ignored)) continue;
    throw ValueError(fmt::format("{} holds no run: it has no {}", out.string(), name));
  }
  // A launcher writes its last status before it lets the lock go, so the lock is tried first.
  StoredRun run;
  run.live = flock(open_file(out / kMetricsFile, O_RDONLY).number(), LOCK_SH | LOCK_NB) != 0;
  run.status = MappedFile(out / kStatusFile).bytes();
  const MappedFile metrics(out / kMetricsFile);
  run.steps = std::count(metrics.bytes().begin(), metrics.bytes().end(), '\n');

  const auto job = nlohmann::json::parse(std::ifstream(out / kJobFile), nullptr,
                                         /*allow_exceptions=*/false);
  if (job.is_object()) run.endpoint = Endpoint{job.value("address", ""), job.value("token", "")};
  return run;
}

}  // namespace shardwright::internal
