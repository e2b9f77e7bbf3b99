// A worker's own gRPC server, which proto/monitor.proto describes.
#pragma once

#include <memory>
#include <string>

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

class Gauges;

class Monitor {
 public:
  // Listens on any free port of the address from which this host reaches the coordinator, with the
  // coordinator's token and certificate. `gauges` outlives it.
  Monitor(const Endpoint& coordinator, int rank, Gauges& gauges);
  ~Monitor();

  const std::string& address() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace shardwright::internal
