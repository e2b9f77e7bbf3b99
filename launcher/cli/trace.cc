// `trace`: a few steps of every rank, in one file.
#include <absl/strings/match.h>
#include <fmt/format.h>

#include <cmath>
#include <iostream>

#include "core/base/error.h"
#include "core/io/files.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/live_run.h"
#include "launcher/os/process.h"
#include "launcher/rpc/client.h"
#include "proto/monitor.pb.h"
#include "proto/perfetto.pb.h"

namespace shardwright::internal {
namespace {

// The time allowed for the request to reach every worker before the first traced step begins.
constexpr double kHeadStartMs = 300;

struct RankTrace {
  int rank = 0;
  std::string title;
  std::shared_ptr<rpc::Timeline> timeline;
};

int64_t first_moment(const std::vector<RankTrace>& ranks) {
  int64_t first = INT64_MAX;
  for (const RankTrace& rank : ranks) {
    for (const auto& span : rank.timeline->spans())
      first = std::min(first, span.begin_unix_nanoseconds());
  }
  return first;
}

// Each rank is a process with one track, on which a step's ops lie within the step.
std::string as_perfetto(const std::vector<RankTrace>& ranks) {
  const int64_t origin = first_moment(ranks);
  perfetto::Trace trace;
  for (const RankTrace& rank : ranks) {
    const uint32_t number = rank.rank + 1;
    const uint64_t process = uint64_t{2} * number;
    const auto add_packet = [&] {
      perfetto::Packet* packet = trace.add_packet();
      packet->set_sequence(number);
      return packet;
    };
    perfetto::Track* track = add_packet()->mutable_track();
    track->set_id(process);
    track->mutable_process()->set_pid(static_cast<int32_t>(number));
    track->mutable_process()->set_name(rank.title);
    track = add_packet()->mutable_track();
    track->set_id(process + 1);
    track->set_parent(process);
    track->set_name("ops");

    int64_t now = 0;  // A GPU's clock and its host's may disagree a little.
    const auto add_event = [&](perfetto::Event::Type type, int64_t time) {
      perfetto::Packet* packet = add_packet();
      packet->set_timestamp(now = std::max(now, time - origin));
      packet->mutable_event()->set_type(type);
      packet->mutable_event()->set_track(process + 1);
      return packet->mutable_event();
    };
    std::optional<int64_t> step_end;
    for (const auto& span : rank.timeline->spans()) {
      const bool is_outer = span.category() == "step" || span.category() == "unfinished";
      const int64_t end = span.begin_unix_nanoseconds() + span.nanoseconds();
      if (is_outer && step_end) add_event(perfetto::Event::END, *step_end);
      perfetto::Event* event = add_event(perfetto::Event::BEGIN, span.begin_unix_nanoseconds());
      event->set_name(span.name());
      event->add_categories(span.category());
      if (is_outer) {
        step_end = end;
      } else {
        add_event(perfetto::Event::END, end);
      }
    }
    if (step_end) add_event(perfetto::Event::END, *step_end);
  }
  return trace.SerializeAsString();
}

std::string as_trace_events(const std::vector<RankTrace>& ranks) {
  const int64_t origin = first_moment(ranks);
  const auto microseconds = [](int64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1e3;
  };
  Json events = Json::array();
  for (const RankTrace& rank : ranks) {
    events.push_back({{"ph", "M"},
                      {"pid", rank.rank + 1},
                      {"name", "process_name"},
                      {"args", {{"name", rank.title}}}});
    for (const auto& span : rank.timeline->spans()) {
      events.push_back({{"ph", "X"},
                        {"pid", rank.rank + 1},
                        {"tid", rank.rank + 1},
                        {"name", span.name()},
                        {"cat", span.category()},
                        {"ts", microseconds(span.begin_unix_nanoseconds() - origin)},
                        {"dur", microseconds(span.nanoseconds())}});
    }
  }
  return Json{{"traceEvents", events}}.dump() + "\n";
}

}  // namespace

int trace_command(const std::filesystem::path& out, const TraceFlags& flags) {
  const Endpoint job = live_endpoint(out);
  const std::filesystem::path file = flags.file.empty() ? out / "trace.pftrace" : flags.file;
  if (!is_there(std::filesystem::absolute(file).parent_path()))
    refuse_file(file, "is in a folder that does not exist");
  std::vector<Endpoint> workers;
  std::vector<RankTrace> ranks;
  rpc::TraceRequest request;
  request.set_steps(flags.steps);
  with_status(out, [&](const Json& status) {
    for (const Json& worker : status.at("workers")) {
      workers.push_back({worker.at("address"), job.token, job.certificate});
      ranks.push_back({worker.at("rank"), fmt::format("rank {} on {}", worker.at("rank").dump(),
                                                      worker.at("host").get<std::string>())});
    }
    const Json& metrics = status.at("metrics");
    const double step_ms = metrics.is_null() ? 10'000 : metrics.at("step_ms").get<double>();
    const double lead = 2 + std::floor(kHeadStartMs / step_ms);
    // When a script drives the loop, it may pause between steps for any length of time.
    const bool paced = !status.at("steps").is_null();
    request.set_first_step(status.at("step").get<int64_t>() +
                           (paced ? static_cast<int64_t>(lead) : 2));
    request.set_wait_seconds(
        flags.timeout.value_or(10 + 3 * (lead + flags.steps) * step_ms / 1000));
  });
  if (workers.empty()) throw Error("the run has no workers yet");

  const std::vector<FetchedTrace> fetched = fetch_traces(workers, request);
  size_t complete = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].timeline = fetched[i].timeline;
    if (!ranks[i].timeline)
      warn(fmt::format("{} gave no trace: {}", printable(ranks[i].title), fetched[i].error));
    if (ranks[i].timeline && ranks[i].timeline->complete()) ++complete;
  }
  std::erase_if(ranks, [](const RankTrace& rank) { return !rank.timeline; });
  if (ranks.empty()) throw Error("no rank gave a trace");
  if (complete < ranks.size()) {
    warn(fmt::format(
        "{} rank(s) did not finish the steps in time. The trace ends with what each was doing.",
        ranks.size() - complete));
  }
  const bool json = absl::EndsWithIgnoreCase(file.string(), ".json");
  write_atomically(file, json ? as_trace_events(ranks) : as_perfetto(ranks));
  std::cout << fmt::format("The trace of {} rank(s) is {}. Open it at https://ui.perfetto.dev\n",
                           ranks.size(), file.string());
  return kExitDone;
}

}  // namespace shardwright::internal
