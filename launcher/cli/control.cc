// `status`, `save` and `stop`.
#include <fmt/format.h>

#include <iostream>
#include <thread>

#include "core/base/error.h"
#include "core/base/units.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/live_run.h"
#include "launcher/rpc/client.h"
#include "launcher/run/run_status.h"

namespace shardwright::internal {
namespace {

std::string worker_table(const Json& workers, bool live) {
  const auto row = [](const auto&... cells) {
    std::string line =
        fmt::format("{:>4} {:<12} {:>8} {:>10} {:>9} {:>9}  {:<23} {:<27} {:<23} {}", cells...);
    return line.erase(line.find_last_not_of(' ') + 1) + '\n';
  };
  std::string table =
      row("rank", "host", "pid", "compute ms", "comm ms", "data ms", "resident (arena)",
          "matrix (planned)", "sent (planned)", live ? "now" : "");
  for (const Json& worker : workers) {
    const auto time = [&](const char* key) {
      return fmt::format("{:.1f}", worker.at(key).get<double>());
    };
    const auto beside = [&](auto show, const char* key, const char* planned_key) {
      return fmt::format("{} ({})", show(worker.at(key)),
                         show(worker.at("planned").at(planned_key)));
    };
    table += row(worker.at("rank").dump(), printable(worker.at("host")), worker.at("pid").dump(),
                 time("compute_ms"), time("comm_wait_ms"), time("data_wait_ms"),
                 beside(show_bytes, "peak_resident_bytes", "arena_bytes"),
                 beside(show_flops, "matrix_flops", "matrix_flops"),
                 beside(show_bytes, "bytes_sent", "bytes_sent"), live ? activity_of(worker) : "");
  }
  return table;
}

std::string status_as_text(const Json& status) {
  const Json& workers = status.at("workers");
  const bool live = is_live_state(status.at("state").get<std::string>());
  return fmt::format("{}\n{}\n{}", printable(status.at("job")), headline(status),
                     workers.empty() ? "" : worker_table(workers, live));
}

}  // namespace

int status_command(const std::filesystem::path& out, bool json) {
  with_status(out, [&](const Json& status) {
    std::cout << (json ? dump(status) + "\n" : status_as_text(status));
  });
  return kExitDone;
}

int save_command(const std::filesystem::path& out, bool stop) {
  const Endpoint endpoint = live_endpoint(out);
  const SaveOutcome outcome = request_save(endpoint, stop);
  if (!outcome.error.empty()) throw Error("nothing was saved: " + outcome.error);
  // Wait for the coordinator to exit, so that the next job can take its port.
  for (const auto limit = Clock::now() + Seconds(10);
       stop && Clock::now() < limit && fetch_status(endpoint);)
    std::this_thread::sleep_for(Seconds(0.05));
  std::cout << fmt::format("{} step {}. The checkpoint is {}\n", stop ? "Stopped after" : "Saved",
                           outcome.step, outcome.checkpoint);
  return kExitDone;
}

}  // namespace shardwright::internal
