// The coordinator's side of the tasks that a scheduler started. They outlast any one attempt.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "launcher/rpc/worker_group.h"

namespace shardwright::rpc {
class TaskCommand;
}  // namespace shardwright::rpc

namespace shardwright::internal {

// Any thread may use it.
class Tasks {
 public:
  explicit Tasks(int count) : links_(count) {}

  int count() const { return static_cast<int>(links_.size()); }

  // Waits up to `limit` for all tasks to join, and returns those that have not.
  std::vector<int> wait_for_all(Seconds limit);
  void broadcast(const rpc::TaskCommand& command);
  // Asks every task whether it is there. `wait_for_answers` is true once each has answered or gone.
  void call_roll();
  bool wait_for_answers(Seconds limit);
  // The tasks that are connected and have answered the last roll call, if there has been one.
  std::vector<int> present();
  // Sends a Begin command, with its share of the ranks, to as many of the present tasks as are
  // needed. Returns false if there are too few.
  bool begin(rpc::TaskCommand command);
  // Whether a task of the newest attempt is no longer present, or has been replaced.
  bool has_lost_one();
  // Tells every task, and any that joins later, to exit with this status, and gives them a moment
  // to.
  void dismiss(int exit_status);

  // The thread that serves a task's stream calls `join`, `answer` and `leave`. `join` returns false
  // if another task has that number.
  bool join(int task, ServerStream<rpc::TaskCommand> stream);
  void answer(int task, int roll_call);
  struct Departure {
    bool was_dismissed = false;
    int attempt = -1;  // The last attempt in which it had workers.
  };
  Departure leave(int task);

  // Waits until each task of the attempt has given its data for that round. Nothing if `cancelled`
  // comes true.
  std::optional<std::string> gather(int attempt, int round, const std::string& data,
                                    const std::function<bool()>& cancelled);

 private:
  struct TaskLink {
    std::optional<ServerStream<rpc::TaskCommand>> stream;
    int answered = 0;
    int attempt = -1;
  };

  struct Round {
    int missing = 0;
    std::string data;
  };

  bool is_present(const TaskLink& link) const { return link.stream && link.answered == roll_call_; }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<TaskLink> links_;
  int connected_ = 0;
  int roll_call_ = 0;
  // The newest attempt, and how many tasks it has.
  int attempt_ = 0;
  int working_ = 0;
  std::optional<int> exit_status_;
  std::map<std::pair<int, int>, std::shared_ptr<Round>> rounds_;
};

}  // namespace shardwright::internal
