#include "tests/fake_gpu/scheduler.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu {

class Queue {
 public:
  struct Item {
    Work work;                    // None in a wait.
    std::optional<Mark> after;    // Of a wait.
    std::shared_ptr<double> end;  // The clock when it has finished.
  };

  // A wait that is still in the queue.
  struct Wait {
    int64_t position = 0;
    Mark mark;
    bool goes_first = false;  // What it waits for runs before this queue's earlier work.
  };

  int64_t pushed() const { return finished + std::ssize(items); }

  std::deque<Item> items;
  std::deque<Wait> waits;
  int64_t finished = 0;
  int64_t waits_pushed = 0;
  double clock = 0;
  std::shared_ptr<double> last_end = std::make_shared<double>(0);
};

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// How long work that no wait needs is put off, after the last call that queued or needed any.
constexpr auto kPatience = std::chrono::milliseconds(300);

thread_local const char* running_name = nullptr;

bool reached(const Mark& mark) { return mark.queue->finished >= mark.position; }

bool can_run(const Queue& queue) {
  return !queue.items.empty() &&
         (!queue.items.front().after || reached(*queue.items.front().after));
}

// The queue whose first item should run next, on the way to a mark that is not reached yet.
Queue& next_towards(const Mark& goal) {
  Queue& queue = *goal.queue;
  for (const Queue::Wait& wait : queue.waits) {
    if (wait.position > goal.position) break;
    if (reached(wait.mark)) continue;
    if (wait.goes_first || !can_run(queue)) return next_towards(wait.mark);
    break;
  }
  return queue;
}

// From 1 to 2 microseconds.
double invented_milliseconds(const std::string& name) {
  return 1e-3 + 1e-6 * static_cast<double>(std::hash<std::string>()(name) % 1000);
}

class Scheduler {
 public:
  // It is never destroyed, since its thread runs until the process ends.
  static Scheduler& get() {
    static auto* const one = new Scheduler;
    return *one;
  }

  void push(const std::shared_ptr<Queue>& queue, Queue::Item item) {
    const Lock lock(mutex);
    if (item.after)
      queue->waits.push_back({queue->pushed() + 1, *item.after, queue->waits_pushed++ % 2 == 0});
    queue->last_end = item.end = std::make_shared<double>();
    if (busy.empty()) work_came_.notify_one();
    if (queue->items.empty()) busy.push_back(queue);
    queue->items.push_back(std::move(item));
    last_activity_ = Clock::now();
  }

  // The caller holds the mutex.
  void ask_for(const Mark& mark) {
    const auto covers = [&](const Mark& goal) {
      return goal.queue == mark.queue && goal.position >= mark.position;
    };
    if (reached(mark) || std::ranges::any_of(goals_, covers)) return;
    goals_.push_back(mark);
    work_came_.notify_one();
  }

  std::mutex mutex;
  std::condition_variable goal_reached;
  std::vector<std::shared_ptr<Queue>> busy;  // Those that have items.

 private:
  Scheduler() {
    // Signals for the process are left to its own threads.
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    std::thread([this] { run(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void run() {
    for (Lock lock(mutex);;) {
      if (std::erase_if(goals_, reached) > 0) goal_reached.notify_all();
      if (!goals_.empty() && advance(next_towards(goals_.front()), lock)) {
        last_activity_ = Clock::now();
      } else if (busy.empty()) {
        work_came_.wait(lock);
      } else if (Clock::now() >= last_activity_ + kPatience) {
        for (const std::shared_ptr<Queue>& queue : std::vector(busy)) {
          if (can_run(*queue)) advance(*queue, lock);
        }
      } else if (goals_.empty()) {
        work_came_.wait_until(lock, last_activity_ + kPatience);
      }
    }
  }

  // Works on the first item of a queue, and returns whether that has finished.
  bool advance(Queue& queue, Lock& lock) {
    Queue::Item& item = queue.items.front();
    if (item.after) {
      queue.clock = std::max(queue.clock, *item.after->milliseconds);
      queue.waits.pop_front();
    } else {
      lock.unlock();
      const bool finished = run_work(item.work);
      lock.lock();
      if (!finished) return false;
      queue.clock += invented_milliseconds(item.work.name);
    }
    *item.end = queue.clock;
    ++queue.finished;
    queue.items.pop_front();
    std::erase_if(busy, [](const std::shared_ptr<Queue>& each) { return each->items.empty(); });
    return true;
  }

  static bool run_work(const Work& work) {
    running_name = work.name.c_str();
    try {
      const bool finished = work.advance();
      running_name = nullptr;
      return finished;
    } catch (const std::exception& error) {
      undefined_behaviour(work.name + ": " + error.what());
    }
  }

  std::condition_variable work_came_;
  std::vector<Mark> goals_;
  Clock::time_point last_activity_;
};

}  // namespace

std::shared_ptr<Queue> make_queue() { return std::make_shared<Queue>(); }

void push(const std::shared_ptr<Queue>& queue, Work work) {
  Scheduler::get().push(queue, {.work = std::move(work)});
}

void push_wait(const std::shared_ptr<Queue>& queue, const Mark& mark) {
  Scheduler::get().push(queue, {.after = mark});
}

Mark mark_end(const std::shared_ptr<Queue>& queue) {
  const Lock lock(Scheduler::get().mutex);
  return {queue, queue->pushed(), queue->last_end};
}

bool is_reached(const Mark& mark) {
  const Lock lock(Scheduler::get().mutex);
  return reached(mark);
}

void ask_for(const Mark& mark) {
  const Lock lock(Scheduler::get().mutex);
  Scheduler::get().ask_for(mark);
}

void wait_for(const Mark& mark) {
  Scheduler& scheduler = Scheduler::get();
  Lock lock(scheduler.mutex);
  scheduler.ask_for(mark);
  scheduler.goal_reached.wait(lock, [&] { return reached(mark); });
}

void wait_for_all() {
  Lock lock(Scheduler::get().mutex);
  const std::vector<std::shared_ptr<Queue>> queues = Scheduler::get().busy;
  lock.unlock();
  for (const std::shared_ptr<Queue>& queue : queues) wait_for(mark_end(queue));
}

const char* running_work() { return running_name; }

}  // namespace fake_gpu
