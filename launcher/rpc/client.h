// Single calls to a job's servers.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/rpc/endpoint.h"

namespace shardwright::rpc {
class Timeline;
class TraceRequest;
}  // namespace shardwright::rpc

namespace shardwright::internal {

// The endpoint with just one address: its only one, or the first to answer within the limit.
std::optional<Endpoint> choose_address(const Endpoint& endpoint, Seconds limit);

// The error for a host that has tried every address in vain.
std::string describe_unreachable(const Endpoint& coordinator);

// The job's status as JSON, or nothing if its coordinator does not answer within two seconds.
std::optional<std::string> fetch_status(const Endpoint& coordinator);

struct SaveOutcome {
  int64_t step = 0;
  std::string checkpoint = {};
  std::string error = {};  // Empty if it was saved.
};

// Waits for the checkpoint, for as long as the coordinator answers.
SaveOutcome request_save(const Endpoint& coordinator, bool stop);

// Waits for every task's data. A failure is an Error.
std::string gather(const Endpoint& coordinator, int attempt, int round, const std::string& data);

struct FetchedTrace {
  std::shared_ptr<rpc::Timeline> timeline;  // By this host's clock. Null if there is an error.
  std::string error;
};

// Asks all the workers at once.
std::vector<FetchedTrace> fetch_traces(const std::vector<Endpoint>& workers,
                                       const rpc::TraceRequest& request);

}  // namespace shardwright::internal
