#include "launcher/run/run_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/base/error.h"
#include "launcher/os/process.h"
#include "launcher/rpc/client.h"
#include "launcher/run/tensorboard.h"
#include "parallel/plan/plan_proto.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kStatusFile = "status.json";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kPlanFile = "plan.bin";
constexpr const char* kPlanTextFile = "plan.txt";
constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kLogs = "logs";
constexpr const char* kEvents = "tensorboard";
constexpr const char* kCertificateFile = "tls.crt";
constexpr const char* kTokenFile = "job.token";

// The metrics file comes last, since it is what claims the folder.
constexpr std::array kRunFiles = {kCheckpoints, kStatusFile, kPlanTextFile,
                                  kPlanFile,    kJobFile,    kMetricsFile};

[[noreturn]] void refuse_live(const fs::path& out) {
  throw ValueError(fmt::format("--out {} is in use by a job that is still running", out.string()));
}

const char* a_run_file_in(const fs::path& out) {
  for (const char* name : kRunFiles) {
    if (is_there(out / name)) return name;
  }
  return nullptr;
}

// Returns false only if another process holds the lock. Any other failure means that the file
// system has no locks.
bool try_lock(const FileHandle& file, int kind) {
  return flock(file.number(), kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

struct Prefix {
  int64_t bytes = 0;
  int64_t step = 0;
};

// The whole lines of the metrics, up to that of `last_step`.
Prefix metrics_through(const fs::path& out, int64_t last_step) {
  Prefix prefix;
  std::ifstream file(out / kMetricsFile);
  for (std::string line; std::getline(file, line) && !file.eof();) {
    const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    const bool has_step = json.contains("step") && json["step"].is_number_integer();
    if (has_step && json["step"] > last_step) break;
    prefix.bytes += std::ssize(line) + 1;
    if (has_step) prefix.step = json["step"];
  }
  return prefix;
}

}  // namespace

void require_free(const fs::path& out, bool resume) {
  std::error_code ignored;  // `claim` names whatever stops the folder from being used.
  if (fs::exists(out, ignored) && !fs::is_directory(out)) {
    throw ValueError(fmt::format("--out {} is not a folder", out.string()));
  }
  if (const char* name = a_run_file_in(out); name != nullptr && !resume) {
    throw ValueError(fmt::format(
        "--out {} already holds a run (it has {}). Continue it with --resume, or choose another.",
        out.string(), name));
  }
  // Some cluster file systems keep a lock to one host, so the coordinator is asked too.
  const auto stored = nlohmann::json::parse(std::ifstream(out / kStatusFile), nullptr, false);
  if (stored.contains("version") && stored["version"] > kRunFormatVersion)
    throw ValueError(fmt::format("{} is the run of a newer Shardwright", out.string()));
  if (stored.contains("state") &&
      !is_live_state(stored["state"].is_string() ? stored["state"].get<std::string>() : ""))
    return;
  const std::optional<JobFile> job = read_job_file(out);
  if (job && fetch_status(job->endpoint)) refuse_live(out);
}

RunFolder::RunFolder(fs::path out, bool resume, const JobFile& job)
    : out_(std::move(out)), endpoint_(job.endpoint), metrics_(out_ / kMetricsFile) {
  claim(resume);
  try {
    write_job_file(out_, job);
  } catch (const Error& error) {
    abandon();
    throw ValueError(error.what());
  }
}

RunFolder::~RunFolder() {
  abandon();
  flock(lock_.number(), LOCK_UN);  // A child that was forked meanwhile shares the descriptor.
}

void RunFolder::claim(bool resume) {
  std::error_code error;
  made_folder_ = fs::create_directories(out_, error);
  if (error) {
    throw ValueError(fmt::format("cannot make --out {}: {}", out_.string(), error.message()));
  }
  const bool is_new = a_run_file_in(out_) == nullptr;
  try {
    lock_ = open_file(out_ / kMetricsFile, O_WRONLY | O_CREAT | (resume ? 0 : O_EXCL));
  } catch (const Error& failure) {
    require_free(out_, resume);
    throw ValueError(failure.what());
  }
  // Try for a while, since `shardwright status` also takes the lock for an instant.
  for (const auto deadline = Clock::now() + 500ms; !try_lock(lock_, LOCK_EX);) {
    if (Clock::now() > deadline) refuse_live(out_);
    std::this_thread::sleep_for(10ms);
  }
  disposable_ = is_new;
}

void RunFolder::abandon() {
  if (!disposable_) return;
  std::error_code ignored;
  for (const char* name : kRunFiles) fs::remove(out_ / name, ignored);
  if (made_folder_) fs::remove(out_, ignored);
}

void RunFolder::begin(const Plan& plan, std::string_view status, bool with_token_file) {
  try {
    write_atomically(out_ / kStatusFile, fmt::format("{}\n", status));
    write_atomically(out_ / kPlanFile, serialize_plan(*PlanAccess::get(plan).data));
    write_atomically(out_ / kPlanTextFile, plan.to_string());
    for (const char* name : {kCheckpoints, kLogs, kEvents}) fs::create_directory(out_ / name);
    if (!endpoint_.certificate.empty())
      write_atomically(out_ / kCertificateFile, endpoint_.certificate);
    if (with_token_file) write_atomically(out_ / kTokenFile, endpoint_.token, 0600);
  } catch (const std::exception& error) {
    throw ValueError(error.what());
  }
  disposable_ = false;
}

fs::path RunFolder::logs() const { return out_ / kLogs; }

void RunFolder::rewind(int64_t step) {
  if (ftruncate(lock_.number(), metrics_through(out_, step).bytes) != 0)
    throw_errno("cannot shorten " + (out_ / kMetricsFile).string());
  metrics_ = Journal(out_ / kMetricsFile);
  events_.emplace(out_ / kEvents / event_file_name()).add(start_events(step + 1));
}

void RunFolder::add_metrics(const Metrics& metrics) {
  metrics_.add(to_json(metrics) + "\n");
  events_->add(step_event(metrics));
}

bool RunFolder::flush_metrics() {
  events_->flush();
  return metrics_.flush();
}

void RunFolder::sync_metrics() const { fsync(lock_.number()); }

void RunFolder::write_profile(std::string_view rows) {
  write_atomically(out_ / "profile.json", fmt::format("{}\n", rows));
}

void RunFolder::write_status(std::string_view status) {
  try {
    write_atomically(out_ / kStatusFile, fmt::format("{}\n", status));
  } catch (const Error& error) {
    warn(error.what());
  }
}

StoredRun read_run(const fs::path& out) {
  for (const char* name : {kStatusFile, kMetricsFile}) {
    if (is_there(out / name)) continue;
    throw ValueError(fmt::format("{} holds no run: it has no {}", out.string(), name));
  }
  // A launcher writes its last status before it lets the lock go, so the lock is tried first.
  StoredRun run;
  run.live = !try_lock(open_file(out / kMetricsFile, O_RDONLY), LOCK_SH);
  run.status = MappedFile(out / kStatusFile).bytes();
  if (const std::optional<JobFile> job = read_job_file(out)) run.endpoint = job->endpoint;
  return run;
}

int64_t last_step_of(const fs::path& out) { return metrics_through(out, INT64_MAX).step; }

}  // namespace shardwright::internal
