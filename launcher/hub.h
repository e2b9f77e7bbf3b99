// The coordinator's gRPC server: a stream to each worker, and the verdict when one fails. It does
// not know how the workers were started.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/endpoint.h"

namespace shardwright::rpc {
class Command;
class Report;
}  // namespace shardwright::rpc

namespace shardwright::internal {

template <typename Body>
struct Letter;

struct HubOptions {
  int ranks = 1;
  int port = 0;  // On loopback; 0 for any that is free.
  // Answers GetStatus, on any thread.
  std::function<std::string()> status = [] { return "{}"; };
  // Called about every 50 ms by the calls that wait. What it throws fails the job, and leaves them.
  std::function<void()> poll = {};
};

// Once the job has failed, every stream is cut, and the calls that wait throw an Error with the
// first cause.
class Hub {
 public:
  // Listens, with a new token. A port that is taken is a ValueError.
  explicit Hub(HubOptions options);
  ~Hub();

  const Endpoint& endpoint() const;
  int ranks() const;

  // Waits until every rank has said hello, for two minutes at most.
  std::vector<WorkerInfo> wait_for_workers();

  void send(int rank, const rpc::Command& command, std::string_view attachment = {});
  // Waits for that rank's next report.
  Letter<rpc::Report> receive(int rank);

  // Calls HubOptions::poll if that is due, for a caller that is busy with something else.
  void poll();

  // "rank 1 (pid 77 on node)", once it has said hello.
  std::string name_of(int rank) const;
  std::optional<std::string> failure() const;

  // From any thread: ends the job, unless it has ended.
  void fail(const std::string& why);
  // From any thread: a process that the workers need has ended. A worker's own account comes first.
  void lose_process(const std::string& what);

  // Tells the workers to exit. False if they cannot be told, as the job failed or never began.
  bool dismiss();

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace shardwright::internal
