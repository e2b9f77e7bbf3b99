// The coordinator's gRPC server. It lasts the whole job, and has a new worker group for each
// attempt.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/rpc/client.h"
#include "launcher/rpc/network.h"
#include "launcher/rpc/tasks.h"
#include "launcher/rpc/worker_group.h"

namespace shardwright::internal {

// How a job answers the outside. Each may be called on any thread.
struct CoordinatorHooks {
  std::function<std::string(const std::vector<WorkerView>&)> status = [](const auto&) {
    return "{}";
  };
  // Waits for a checkpoint, or until `cancelled` is true.
  std::function<SaveOutcome(bool stop, const std::function<bool()>& cancelled)> save = {};
  // A worker or a task has had a signal, as in "SIGTERM to rank 3". By default the job fails.
  std::function<void(const std::string&)> signalled = {};
};

struct CoordinatorServerOptions {
  std::string host = kLoopback;
  int port = 0;       // 0 for any that is free.
  std::string token;  // By default, a new one.
  bool tls = false;
  Seconds patience = {};  // How long a client may answer no ping; 0 for no limit.
  int tasks = 0;
  bool is_elastic = false;  // The loss of a task ends only its attempt, and not the job.
  std::string launch;
  CoordinatorHooks hooks;
};

class CoordinatorServer {
 public:
  // Listens. A port that is taken is a ValueError.
  explicit CoordinatorServer(CoordinatorServerOptions options);
  ~CoordinatorServer();

  const Endpoint& endpoint() const;
  Tasks& tasks();

  // Fails the previous worker group, and admits workers to a new one instead.
  std::shared_ptr<WorkerGroup> new_worker_group(WorkerGroupOptions options);

  // Any thread may call the functions below.

  // The workers of the newest worker group.
  std::vector<WorkerView> views() const;
  // Ends this attempt, and every later one.
  void fail(const std::string& why);
  void throw_if_failed() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace shardwright::internal
