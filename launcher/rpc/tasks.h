// The coordinator's side of the tasks that a scheduler started. They outlast any one attempt.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "launcher/rpc/crew.h"

namespace shardwright::rpc {
class TaskCommand;
}  // namespace shardwright::rpc

namespace shardwright::internal {

// Any thread may use it.
class Tasks {
 public:
  explicit Tasks(int count) : links_(count) {}

  int count() const { return static_cast<int>(links_.size()); }

  // Those that have not joined, after waiting up to `limit` for all to.
  std::vector<int> wait_for_all(Seconds limit);
  void broadcast(const rpc::TaskCommand& command);
  // Tells them, and any that come later, to exit so, and gives them a moment to.
  void dismiss(int exit_status);

  // For the thread that serves a task's stream. False if another has its number.
  bool join(int task, Line<rpc::TaskCommand> line);
  // False if it had been dismissed.
  bool leave(int task);

  // Waits until every task has given its data for that round. Nothing if `cancelled` comes true.
  std::optional<std::string> gather(int attempt, int round, const std::string& data,
                                    const std::function<bool()>& cancelled);

 private:
  struct Link {
    bool joined = false;
    std::optional<Line<rpc::TaskCommand>> line;
  };

  struct Round {
    int given = 0;
    std::string data;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Link> links_;
  int joined_ = 0;
  int left_ = 0;
  std::optional<int> exit_status_;
  std::map<std::pair<int, int>, std::shared_ptr<Round>> rounds_;
};

}  // namespace shardwright::internal
