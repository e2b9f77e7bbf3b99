#include "launcher/rpc/tasks.h"

#include "proto/worker.pb.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

rpc::TaskCommand exit_command(int status) {
  rpc::TaskCommand command;
  command.set_exit_status(status);
  return command;
}

}  // namespace

std::vector<int> Tasks::wait_for_all(Seconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return joined_ == count(); });
  std::vector<int> missing;
  for (int task = 0; task < count(); ++task) {
    if (!links_[task].joined) missing.push_back(task);
  }
  return missing;
}

// A task's few, small commands always fit its stream's buffers, so no write waits.
void Tasks::broadcast(const rpc::TaskCommand& command) {
  const std::lock_guard lock(mutex_);
  for (const Link& link : links_) {
    if (link.line) link.line->write(command, {});
  }
}

void Tasks::dismiss(int exit_status) {
  std::unique_lock lock(mutex_);
  exit_status_ = exit_status;
  for (const Link& link : links_) {
    if (link.line) link.line->write(exit_command(exit_status), {});
  }
  changed_.wait_for(lock, 3s, [&] { return left_ == joined_; });
}

bool Tasks::join(int task, Line<rpc::TaskCommand> line) {
  const std::lock_guard lock(mutex_);
  if (task < 0 || task >= count() || links_[task].joined) return false;
  rpc::TaskCommand welcome;
  welcome.mutable_welcome();
  line.write(welcome, {});
  if (exit_status_) line.write(exit_command(*exit_status_), {});
  links_[task] = {true, std::move(line)};
  ++joined_;
  changed_.notify_all();
  return true;
}

bool Tasks::leave(int task) {
  const std::lock_guard lock(mutex_);
  links_[task].line.reset();
  ++left_;
  changed_.notify_all();
  return !exit_status_;
}

std::optional<std::string> Tasks::gather(int attempt, int round, const std::string& data,
                                         const std::function<bool()>& cancelled) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Round> ours =
      rounds_.try_emplace({attempt, round}, std::make_shared<Round>()).first->second;
  ours->data += data;
  if (++ours->given == count()) {
    rounds_.erase(rounds_.begin(), rounds_.upper_bound({attempt, round}));
    changed_.notify_all();
  }
  while (!changed_.wait_for(lock, 200ms, [&] { return ours->given == count(); })) {
    if (cancelled()) return std::nullopt;
  }
  lock.unlock();
  return ours->data;
}

}  // namespace shardwright::internal
