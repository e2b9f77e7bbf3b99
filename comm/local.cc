// The transport for ranks that are threads of one process. It has no thread of its own: the rank
// whose call makes a transfer possible performs it.
#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <span>

#include "comm/collective.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

using Kind = Collective::Kind;
using Bytes = std::span<std::byte>;

struct RankQueue {
  Groups groups;
  // Unfinished collectives. An exchange loses each message as it is delivered.
  std::deque<Collective> queue;
  int64_t finished = 0;
  int64_t released = 0;  // The last ticket that may move bytes.
  bool gone = false;
  std::condition_variable wake;

  Collective* running() { return finished < released ? &queue.front() : nullptr; }
};

// Returns the memory that a collective reads if `reads` is set, and otherwise what it writes.
std::vector<Bytes> operands(const Collective& c, const Groups& groups, bool reads) {
  if (c.kind == Kind::kExchange) {
    std::vector<Bytes> spans;
    for (const Message& m : reads ? c.sends : c.receives) spans.emplace_back(m.data, m.bytes);
    return spans;
  }
  const bool whole = c.kind == (reads ? Kind::kReduceScatter : Kind::kAllGather);
  const size_t bytes = c.count * size_of(c.dtype) * (whole ? groups[c.group].size() : 1);
  return {Bytes(reads ? c.send : c.receive, bytes)};
}

// Fills the newest collective's destinations with NaN or -1, apart from any that is still to be
// read, as in an all-reduce in place.
void spoil_destinations(const RankQueue& rank) {
  for (const Bytes to : operands(rank.queue.back(), rank.groups, false)) {
    bool needed = false;
    for (const Collective& pending : rank.queue) {
      for (const Bytes from : operands(pending, rank.groups, true)) {
        needed |= from.data() < to.data() + to.size() && to.data() < from.data() + from.size();
      }
    }
    if (!needed) std::fill(to.begin(), to.end(), std::byte{0xff});
  }
}

// Performs a collective on which `parts`, one for each member in order, agree.
void perform(const std::vector<Collective*>& parts) {
  const Collective& first = *parts.front();
  const size_t bytes = first.count * size_of(first.dtype);
  if (bytes == 0) return;
  const bool gather = first.kind == Kind::kAllGather;
  const bool scatter = first.kind == Kind::kReduceScatter;
  const int64_t blocks = gather || scatter ? std::ssize(parts) : 1;
  std::vector<std::byte> result(blocks * bytes);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (gather || i == 0) {
      std::memcpy(result.data() + i * bytes, parts[i]->send, gather ? bytes : result.size());
    } else {
      fold(first.dtype, first.combiner, parts[i]->send, result.data(), blocks * first.count);
    }
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    std::memcpy(parts[i]->receive, result.data() + (scatter ? i * bytes : 0),
                scatter ? bytes : result.size());
  }
}

bool agree(const Collective& a, const Collective& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.count == b.count &&
         (a.kind == Kind::kAllGather || a.combiner == b.combiner);
}

// The state of all the ranks.
class World {
 public:
  World(int size, bool lazy) : ranks_(size), lazy_(lazy) {}

  int size() const { return static_cast<int>(ranks_.size()); }

  void connect(int r, const Groups& groups) {
    check_groups(groups, r, size());
    const std::lock_guard lock(mutex_);
    ranks_[r].groups = groups;
  }

  int64_t start(int r, const Collective& collective) {
    const std::lock_guard lock(mutex_);
    RankQueue& rank = ranks_[r];
    check_collective(collective, rank.groups, r, size());
    rank.queue.push_back(collective);
    const int64_t ticket = rank.finished + std::ssize(rank.queue);
    if (lazy_) {
      spoil_destinations(rank);
    } else {
      release(r, ticket);
    }
    return ticket;
  }

  void wait(int r, int64_t ticket) {
    std::unique_lock lock(mutex_);
    RankQueue& rank = ranks_[r];
    check_ticket(ticket, rank.finished + std::ssize(rank.queue));
    release(r, ticket);
    while (error_.empty() && rank.finished < ticket) {
      detect_deadlock();
      if (error_.empty()) rank.wake.wait(lock);
    }
    if (!error_.empty()) throw Error(error_);
  }

  void abort(int r) {
    const std::lock_guard lock(mutex_);
    fail(fmt::format("rank {} aborted the job", r));
  }

  void leave(int r) {
    const std::lock_guard lock(mutex_);
    ranks_[r].gone = true;
    ranks_[r].released = ranks_[r].finished;
    detect_deadlock();
  }

 private:
  void fail(std::string why) {
    if (error_.empty()) error_ = std::move(why);
    for (RankQueue& rank : ranks_) rank.wake.notify_one();
  }

  void disagree(int a, int b) {
    fail(fmt::format("ranks disagree: {}; {}", state_of(a), state_of(b)));
  }

  std::string state_of(int r) {
    const Collective* c = ranks_[r].running();
    if (c == nullptr) return fmt::format("rank {} has left", r);
    if (c->kind == Kind::kExchange) return fmt::format("rank {} is in {}", r, describe(*c));
    return fmt::format("rank {} is in {} [{}]", r, describe(*c),
                       fmt::join(ranks_[r].groups[c->group], ", "));
  }

  // Lets rank r's collectives up to `ticket` run, then does everything that has become possible.
  void release(int r, int64_t ticket) {
    ranks_[r].released = std::max(ranks_[r].released, ticket);
    to_visit_ = {r};
    while (!to_visit_.empty() && error_.empty()) {
      const int next = to_visit_.back();
      to_visit_.pop_back();
      const Collective* c = ranks_[next].running();
      if (c == nullptr) continue;
      c->kind == Kind::kExchange ? advance_exchange(next) : advance_group(next);
    }
  }

  void finish(int r) {
    ranks_[r].queue.pop_front();
    ++ranks_[r].finished;
    ranks_[r].wake.notify_one();
    to_visit_.push_back(r);
  }

  // The ranks that rank r's running collective still needs something from.
  std::vector<int> awaited_by(int r) {
    std::vector<int> peers;
    const Collective* c = ranks_[r].running();
    if (c == nullptr) return peers;
    if (c->kind == Kind::kExchange) {
      for (const Message& message : c->sends) peers.push_back(message.peer);
      for (const Message& message : c->receives) peers.push_back(message.peer);
      return peers;
    }
    for (const int member : ranks_[r].groups[c->group]) {
      const Collective* other = ranks_[member].running();
      if (other == nullptr || other->kind == Kind::kExchange || other->group != c->group) {
        peers.push_back(member);
      }
    }
    return peers;
  }

  void advance_group(int r) {
    if (!awaited_by(r).empty()) return;
    const Collective& c = *ranks_[r].running();
    const std::vector<int>& members = ranks_[r].groups[c.group];
    std::vector<Collective*> parts;
    for (const int member : members) {
      parts.push_back(ranks_[member].running());
      if (!agree(c, *parts.back()) || ranks_[member].groups[c.group] != members) {
        return disagree(r, member);
      }
    }
    perform(parts);
    for (const int member : members) finish(member);
  }

  void advance_exchange(int r) {
    for (const int peer : awaited_by(r)) {
      if (deliver(r, peer) || deliver(peer, r)) to_visit_.push_back(peer);
    }
    if (awaited_by(r).empty()) finish(r);
  }

  // Moves the message from one rank to another, if both are ready for it.
  bool deliver(int from, int to) {
    Collective* sender = ranks_[from].running();
    Collective* receiver = ranks_[to].running();
    for (const Collective* c : {sender, receiver}) {
      if (c == nullptr || c->kind != Kind::kExchange) return false;
    }
    const auto find = [](std::vector<Message>& messages, int peer) {
      return std::find_if(messages.begin(), messages.end(),
                          [&](const Message& message) { return message.peer == peer; });
    };
    const auto send = find(sender->sends, to);
    const auto receive = find(receiver->receives, from);
    if (send == sender->sends.end() || receive == receiver->receives.end()) return false;
    if (send->bytes != receive->bytes) {
      disagree(from, to);
      return false;
    }
    std::memcpy(receive->data, send->data, send->bytes);
    sender->sends.erase(send);
    receiver->receives.erase(receive);
    return true;
  }

  // Sorts the wait-for graph topologically: a rank can go on once all the ranks that it awaits can.
  // The ranks left over are in a cycle, or await a rank that has left.
  void detect_deadlock() {
    std::vector<int> blockers(size());
    std::vector<std::vector<int>> waiters(size());
    std::vector<int> able;
    for (int r = 0; r < size(); ++r) {
      for (const int peer : awaited_by(r)) {
        ++blockers[r];
        waiters[peer].push_back(r);
      }
      if (blockers[r] == 0 && !ranks_[r].gone) able.push_back(r);
    }
    for (size_t i = 0; i < able.size(); ++i) {
      for (const int waiter : waiters[able[i]]) {
        if (--blockers[waiter] == 0) able.push_back(waiter);
      }
    }
    std::vector<std::string> stuck;
    for (int r = 0; r < size(); ++r) {
      if (blockers[r] > 0 || (ranks_[r].gone && !waiters[r].empty())) stuck.push_back(state_of(r));
    }
    if (!stuck.empty()) fail(fmt::format("deadlock: {}", fmt::join(stuck, "; ")));
  }

  std::mutex mutex_;
  std::vector<RankQueue> ranks_;
  std::vector<int> to_visit_;
  std::string error_;
  bool lazy_;
};

class LocalCommunicator final : public Communicator {
 public:
  LocalCommunicator(std::shared_ptr<World> world, int rank)
      : world_(std::move(world)), rank_(rank) {}
  ~LocalCommunicator() override { world_->leave(rank_); }

  int rank() const override { return rank_; }
  int size() const override { return world_->size(); }
  void connect(const Groups& groups) override { world_->connect(rank_, groups); }
  int64_t start(const Collective& collective) override { return world_->start(rank_, collective); }
  void wait(int64_t ticket) override { world_->wait(rank_, ticket); }
  void abort() override { world_->abort(rank_); }

 private:
  std::shared_ptr<World> world_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_local_communicators(int ranks, bool lazy) {
  if (ranks < 1) throw ValueError(fmt::format("a job needs at least one rank, not {}", ranks));
  const auto world = std::make_shared<World>(ranks, lazy);
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators.push_back(std::make_unique<LocalCommunicator>(world, rank));
  }
  return communicators;
}

}  // namespace shardwright::internal
