#include "launcher/rpc/client.h"

#include <fmt/format.h>

#include <deque>
#include <latch>

#include "core/base/error.h"
#include "launcher/os/host.h"
#include "launcher/rpc/channel.h"
#include "proto/monitor.grpc.pb.h"
#include "proto/worker.grpc.pb.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

constexpr Seconds kQuickCall(2);

int64_t unix_microseconds() { return std::chrono::system_clock::now().time_since_epoch() / 1us; }

// How far the worker's clock is ahead of this one. The quickest of a few calls tells it best.
int64_t clock_lead_microseconds(rpc::Worker::Stub& stub, const Endpoint& worker) {
  int64_t quickest = INT64_MAX;
  int64_t lead = 0;
  for (int call = 0; call < 3; ++call) {
    CallContext context(worker, kQuickCall);
    rpc::WorkerStatus status;
    const int64_t before = unix_microseconds();
    if (!stub.GetStatus(&context, {}, &status).ok()) break;
    const int64_t took = unix_microseconds() - before;
    if (took >= quickest) continue;
    quickest = took;
    lead = status.unix_microseconds() - (before + took / 2);
  }
  // A lead of less than half the round trip cannot be told from none.
  return std::abs(lead) <= quickest / 2 ? 0 : lead;
}

}  // namespace

std::optional<Endpoint> choose_address(const Endpoint& endpoint, Seconds limit) {
  if (endpoint.other_addresses.empty()) return endpoint;
  std::vector<std::pair<Endpoint, std::shared_ptr<grpc::Channel>>> candidates;
  const auto add = [&](const std::string& address) {
    const Endpoint one{address, endpoint.token, endpoint.certificate, endpoint.key};
    candidates.emplace_back(one, open_channel(one));
  };
  add(endpoint.address);
  for (const std::string& address : endpoint.other_addresses) add(address);
  for (const auto deadline = Clock::now() + limit; Clock::now() < deadline;) {
    size_t refused = 0;
    for (const auto& [one, channel] : candidates) {
      const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) return one;
      refused += state == GRPC_CHANNEL_TRANSIENT_FAILURE ? 1 : 0;
      // A channel makes progress only while some thread waits for it.
      channel->WaitForStateChange(state, std::chrono::system_clock::now() + 5ms);
    }
    if (refused == candidates.size()) break;
  }
  return std::nullopt;
}

std::string describe_unreachable(const Endpoint& coordinator) {
  std::string addresses = coordinator.address;
  for (const std::string& other : coordinator.other_addresses) addresses += " or " + other;
  return fmt::format(
      "the host {} cannot reach the coordinator at {}. Choose --address and --port, "
      "or open the firewall.",
      host_name(), addresses);
}

std::optional<std::string> fetch_status(const Endpoint& coordinator) {
  const std::optional<Endpoint> endpoint = choose_address(coordinator, kQuickCall);
  if (!endpoint) return std::nullopt;
  CallContext context(*endpoint, kQuickCall);
  rpc::Status status;
  if (!rpc::Coordinator::Stub(open_channel(*endpoint)).GetStatus(&context, {}, &status).ok())
    return std::nullopt;
  return status.json();
}

SaveOutcome request_save(const Endpoint& coordinator, bool stop) {
  const Endpoint endpoint = choose_address(coordinator, kQuickCall).value_or(coordinator);
  rpc::Coordinator::Stub stub(open_channel(endpoint, /*patience=*/30s));
  CallContext context(endpoint);
  rpc::SaveAnswer answer;
  const grpc::Status status =
      stop ? stub.Stop(&context, {}, &answer) : stub.Save(&context, {}, &answer);
  if (status.ok()) return {answer.step(), answer.checkpoint()};
  const bool its_own = status.error_code() == grpc::StatusCode::ABORTED;
  return {.error = (its_own ? "" : "the coordinator did not answer: ") + status.error_message()};
}

std::string gather(const Endpoint& coordinator, int attempt, int round, const std::string& data) {
  rpc::Contribution contribution;
  contribution.set_attempt(attempt);
  contribution.set_round(round);
  contribution.set_data(data);
  CallContext context(coordinator);
  rpc::Gathered gathered;
  const grpc::Status status = rpc::Coordinator::Stub(connect_channel(coordinator))
                                  .Gather(&context, contribution, &gathered);
  if (!status.ok()) throw Error(status.error_message());
  return gathered.data();
}

std::vector<FetchedTrace> fetch_traces(const std::vector<Endpoint>& workers,
                                       const rpc::TraceRequest& request) {
  std::vector<FetchedTrace> traces(workers.size());
  std::deque<rpc::Worker::Stub> stubs;
  std::deque<CallContext> contexts;
  std::latch answered(std::ssize(workers));
  for (size_t i = 0; i < workers.size(); ++i) {
    FetchedTrace& trace = traces[i];
    trace.timeline = std::make_shared<rpc::Timeline>();
    CallContext& context =
        contexts.emplace_back(workers[i], Seconds(request.wait_seconds()) + 2 * kQuickCall);
    stubs.emplace_back(open_channel(workers[i]))
        .async()
        ->Trace(&context, &request, trace.timeline.get(), [&](const grpc::Status& status) {
          if (!status.ok()) trace = {nullptr, status.error_message()};
          answered.count_down();
        });
  }
  answered.wait();
  for (size_t i = 0; i < workers.size(); ++i) {
    if (!traces[i].timeline) continue;
    const int64_t lead = clock_lead_microseconds(stubs[i], workers[i]) * 1000;
    for (rpc::Timeline::Span& span : *traces[i].timeline->mutable_spans())
      span.set_begin_unix_nanoseconds(span.begin_unix_nanoseconds() - lead);
  }
  return traces;
}

}  // namespace shardwright::internal
