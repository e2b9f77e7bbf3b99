#include "launcher/rpc/tasks.h"

#include <algorithm>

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
  changed_.wait_for(lock, limit, [&] { return connected_ == count(); });
  std::vector<int> missing;
  for (int task = 0; task < count(); ++task) {
    if (!links_[task].stream) missing.push_back(task);
  }
  return missing;
}

// A task's few, small commands always fit its stream's buffers, so no write waits.
void Tasks::broadcast(const rpc::TaskCommand& command) {
  const std::lock_guard lock(mutex_);
  for (const TaskLink& link : links_) {
    if (link.stream) link.stream->write(command, {});
  }
}

void Tasks::call_roll() {
  const std::lock_guard lock(mutex_);
  rpc::TaskCommand command;
  command.set_roll_call(++roll_call_);
  for (const TaskLink& link : links_) {
    if (link.stream) link.stream->write(command, {});
  }
}

bool Tasks::wait_for_answers(Seconds limit) {
  std::unique_lock lock(mutex_);
  const auto is_settled = [&](const TaskLink& link) { return !link.stream || is_present(link); };
  return changed_.wait_for(lock, limit, [&] { return std::ranges::all_of(links_, is_settled); });
}

std::vector<int> Tasks::present() {
  const std::lock_guard lock(mutex_);
  std::vector<int> tasks;
  for (int task = 0; task < count(); ++task) {
    if (is_present(links_[task])) tasks.push_back(task);
  }
  return tasks;
}

bool Tasks::begin(rpc::TaskCommand command) {
  const std::lock_guard lock(mutex_);
  rpc::TaskCommand::Begin& begin = *command.mutable_begin();
  const int needed = (begin.ranks() + begin.ranks_per_task() - 1) / begin.ranks_per_task();
  if (std::ranges::count_if(links_, [&](const TaskLink& link) { return is_present(link); }) <
      needed)
    return false;
  attempt_ = begin.attempt();
  working_ = needed;
  for (TaskLink& link : links_) {
    if (!link.stream || !is_present(link) || begin.first_rank() >= begin.ranks()) continue;
    link.attempt = begin.attempt();
    link.stream->write(command, {});
    begin.set_first_rank(begin.first_rank() + begin.ranks_per_task());
  }
  return true;
}

bool Tasks::has_lost_one() {
  const std::lock_guard lock(mutex_);
  const auto remains = [&](const TaskLink& link) {
    return is_present(link) && link.attempt == attempt_;
  };
  return std::ranges::count_if(links_, remains) < working_;
}

void Tasks::dismiss(int exit_status) {
  std::unique_lock lock(mutex_);
  exit_status_ = exit_status;
  for (const TaskLink& link : links_) {
    if (link.stream) link.stream->write(exit_command(exit_status), {});
  }
  changed_.wait_for(lock, 3s, [&] { return connected_ == 0; });
}

bool Tasks::join(int task, ServerStream<rpc::TaskCommand> stream) {
  const std::lock_guard lock(mutex_);
  if (task < 0 || task >= count() || links_[task].stream) return false;
  rpc::TaskCommand welcome;
  welcome.mutable_welcome();
  stream.write(welcome, {});
  if (exit_status_) stream.write(exit_command(*exit_status_), {});
  links_[task] = {.stream = std::move(stream), .answered = roll_call_};
  ++connected_;
  changed_.notify_all();
  return true;
}

void Tasks::answer(int task, int roll_call) {
  const std::lock_guard lock(mutex_);
  links_[task].answered = roll_call;
  changed_.notify_all();
}

Tasks::Departure Tasks::leave(int task) {
  const std::lock_guard lock(mutex_);
  links_[task].stream.reset();
  --connected_;
  changed_.notify_all();
  return {exit_status_.has_value(), links_[task].attempt};
}

std::optional<std::string> Tasks::gather(int attempt, int round, const std::string& data,
                                         const std::function<bool()>& cancelled) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Round> ours =
      rounds_.try_emplace({attempt, round}, std::make_shared<Round>(Round{working_})).first->second;
  ours->data += data;
  if (--ours->missing == 0) {
    rounds_.erase(rounds_.begin(), rounds_.upper_bound({attempt, round}));
    changed_.notify_all();
  }
  while (!changed_.wait_for(lock, 200ms, [&] { return ours->missing == 0; })) {
    if (cancelled()) return std::nullopt;
  }
  lock.unlock();
  return ours->data;
}

}  // namespace shardwright::internal
