// A run's figures over HTTP, at /metrics, in Prometheus's text format.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

class MetricsServer {
 public:
  // Listens on `host`, with the job's token and certificate. A port that is taken is a ValueError.
  // `status` gives the run's status as JSON, on any thread.
  MetricsServer(const Endpoint& job, const std::string& host, int port,
                std::function<std::string()> status);
  ~MetricsServer();

  const std::string& url() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
