#include "launcher/cli/live_run.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/base/error.h"
#include "launcher/rpc/client.h"
#include "launcher/run/run_folder.h"

namespace shardwright::internal {
namespace {

// A worker counts as silent after this long, which is more than the largest job's heartbeat
// interval.
constexpr double kSilentSeconds = 5;

bool is_live(const Json& status) { return is_live_state(status.at("state").get<std::string>()); }

Json current_status(const std::filesystem::path& out) {
  const StoredRun run = read_run(out);
  Json status = Json::parse(run.status);
  if (status.at("version") > kRunFormatVersion) {
    throw ValueError(fmt::format("{} is the run of a newer Shardwright", out.string()));
  }
  // Some cluster file systems keep a lock to one host, so an unlocked run may be live too.
  if (run.endpoint && (run.live || is_live(status))) {
    if (const auto answer = fetch_status(*run.endpoint)) return Json::parse(*answer);
  }
  if (is_live(status)) {
    status["step"] = last_step_of(out);
    if (!run.live) status.update({{"state", "failed"}, {"error", "its launcher was killed"}});
  }
  return status;
}

}  // namespace

void with_status(const std::filesystem::path& out, const std::function<void(const Json&)>& use) {
  try {
    use(current_status(out));
  } catch (const Json::exception& error) {
    throw ValueError(fmt::format("the status of {} is damaged: {}", out.string(), error.what()));
  }
}

Endpoint live_endpoint(const std::filesystem::path& out) {
  with_status(out, [&](const Json& status) {
    if (!is_live(status))
      throw ValueError(fmt::format("the run in {} has ended: {}", out.string(), headline(status)));
  });
  if (const std::optional<JobFile> job = read_job_file(out)) return job->endpoint;
  throw ValueError(
      fmt::format("cannot read {}, which only the run's owner may", (out / kJobFile).string()));
}

std::string dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string printable(std::string text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < 0x20 || byte == 0x7F) text[i] = '?';
    // U+0080 to U+009F are controls too.
    if (byte == 0xC2 && static_cast<unsigned char>(text[i + 1]) < 0xA0) text.replace(i, 2, "?");
  }
  return text;
}

std::string headline(const Json& status) {
  std::string text = fmt::format("{}, at step {}", status.at("state").get<std::string>(),
                                 status.at("step").dump());
  if (!status.at("steps").is_null()) text += " of " + status.at("steps").dump();
  if (const Json& error = status.at("error"); !error.is_null()) {
    std::vector<std::string> lines = absl::StrSplit(error.get<std::string>(), '\n');
    for (std::string& line : lines) line = printable(line);
    return fmt::format("{}: {}", text, fmt::join(lines, "\n"));
  }
  if (const Json& metrics = status.at("metrics"); !metrics.is_null()) {
    text += fmt::format(": loss {:.4f}, {:.0f} tokens/s", metrics.at("loss").get<double>(),
                        metrics.at("tokens_per_s").get<double>());
  }
  return text;
}

bool is_silent(const Json& worker) { return worker.value("silent_seconds", 0.0) > kSilentSeconds; }

std::string activity_of(const Json& worker) {
  const std::string activity = printable(worker.value("activity", ""));
  if (is_silent(worker)) {
    return fmt::format("no answer for {:.0f} s, last {}", worker.at("silent_seconds").get<double>(),
                       activity);
  }
  return (worker.value("writing_checkpoint", false) ? "(saving) " : "") + activity;
}

}  // namespace shardwright::internal
