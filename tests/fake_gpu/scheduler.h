// The pretend GPU's work: queues that one thread runs as late as it may.
//
// Nothing runs until the host waits for it, and then only what that wait needs. Where two queues
// could go in either order, the orders take turns, so that a missing event gives wrong numbers
// whichever side it should have held back. Work that nobody waits for runs after a pause, as
// another process may be waiting for it.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace fake_gpu {

struct Work {
  std::string name;
  // Returns whether the work is finished. If not, as when a peer is late, it is called again.
  std::function<bool()> advance;
};

class Queue;

// The end of what a queue had been given at some time.
struct Mark {
  std::shared_ptr<Queue> queue;
  int64_t position = 0;
  // Once it is reached, the queue's clock. That counts invented durations, which depend only on the
  // names of the work, so that a choice by timing is repeatable.
  std::shared_ptr<double> milliseconds;
};

std::shared_ptr<Queue> make_queue();

void push(const std::shared_ptr<Queue>& queue, Work work);
// The queue's later work runs after the mark is reached.
void push_wait(const std::shared_ptr<Queue>& queue, const Mark& mark);
Mark mark_end(const std::shared_ptr<Queue>& queue);

bool is_reached(const Mark& mark);
// Has the work before the mark run in the background.
void ask_for(const Mark& mark);
void wait_for(const Mark& mark);
void wait_for_all();

// The name of the work that this thread is running, or null on any other thread.
const char* running_work();

}  // namespace fake_gpu
