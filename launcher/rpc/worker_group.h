// The workers of one attempt at a job: a stream to each, and the verdict when one fails. It does
// not know how they were started.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/error.h"
#include "launcher/rpc/diagnosis.h"

namespace shardwright::rpc {
class Command;
class Report;
}  // namespace shardwright::rpc

namespace shardwright::internal {

template <typename Body>
struct Envelope;

// A failure after which new workers may do better.
class Fault : public Error {
 public:
  using Error::Error;
};

struct WorkerGroupOptions {
  int ranks = 1;
  int attempt = 0;
  Seconds start_timeout{120};
  Seconds hang_timeout{300};
  // Called about every 50 ms by the calls that wait. If it throws, the job fails and the waiting
  // call throws that exception.
  std::function<void()> poll = {};
};

// A server's end of one stream.
template <typename Message>
struct ServerStream {
  std::function<void(const Message&, std::string_view attachment)> write;
  std::function<void()> disconnect;
};

// Once the attempt has failed, every stream is disconnected, and the calls that wait throw the
// first cause.
class WorkerGroup {
 public:
  explicit WorkerGroup(WorkerGroupOptions options);
  ~WorkerGroup();

  const WorkerGroupOptions& options() const;
  int ranks() const { return options().ranks; }

  // Only the one thread that drives the job may call the functions from here to `dismiss`.

  // Waits until every rank has said hello.
  std::vector<WorkerInfo> wait_for_workers();
  void send(int rank, const rpc::Command& command, std::string_view attachment = {});
  // Waits for that rank's next report, and calls `meanwhile` at once and then about every 50 ms.
  Envelope<rpc::Report> receive(int rank, const std::function<void()>& meanwhile = {});
  // Calls WorkerGroupOptions::poll if that is due, for a caller that is busy with something else.
  void poll();
  // Tells the workers to exit. False if they cannot be told, as the job failed or never began.
  bool dismiss();

  // Any thread may call the functions from here on.

  // Waits for the end of that rank's background save, and returns why it failed, or "".
  std::string receive_saved(int rank);
  // The workers that have said hello, by rank.
  std::vector<WorkerView> views() const;
  std::string name_of(int rank) const;
  std::optional<std::string> failure() const;
  void throw_if_failed() const;
  // Ends the attempt at once with an Error, unless it has ended.
  void fail(const std::string& why);
  // Reports that a process which the workers need has ended. If a worker reports an error of its
  // own, that is given as the cause instead.
  void lose_process(const std::string& what);
  // Reports the end of a process that cannot be started again. That is then the cause of the
  // failure.
  void lose_for_good(const std::string& what);

  // The thread that serves a worker's stream calls these four. `stream` is used until `leave`
  // returns.

  bool join(const WorkerInfo& worker, const std::string& its_version,
            ServerStream<rpc::Command> stream);
  void hear(int rank);
  void deliver(int rank, Envelope<rpc::Report> envelope);
  void leave(int rank);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The error for a part of the job that is of another release.
std::string describe_other_version(const std::string& who, const std::string& its_version);

}  // namespace shardwright::internal
