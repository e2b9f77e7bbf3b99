#include "runtime/exec/local_job.h"

#include <fmt/format.h>

#include <chrono>
#include <exception>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/devices.h"
#include "parallel/planned.h"

namespace shardwright::internal {

struct LocalJob::Rank {
  std::unique_ptr<Device> device;
  std::unique_ptr<Communicator> communicator;
  std::unique_ptr<Executor> executor;
  StepStats stats;
};

LocalJob::LocalJob(Plan plan, const DeviceFactory& make_device, std::function<void()> poll)
    : plan_(std::move(plan)), poll_(std::move(poll)) {
  if (plan_.devices() > kMaxThreadRanks) {
    throw ValueError(fmt::format("the plan has {} devices, and one process runs at most {} ranks",
                                 plan_.devices(), kMaxThreadRanks));
  }
  const Planned& planned = PlanAccess::get(plan_);
  const int threads =
      std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / plan_.devices());
  for (auto& communicator : make_local_communicators(plan_.devices(), true)) {
    ranks_.push_back(
        {make_device ? make_device() : make_cpu_device(threads), std::move(communicator)});
  }
  on_every_rank([&](Rank& rank) {
    rank.executor = std::make_unique<Executor>(planned.data, *rank.device, *rank.communicator);
    for (const auto& entry : planned.graph->arrays) {
      rank.executor->write(entry.first, [&](const std::string&, const Box& box) {
        return entry.second->slice(box);
      });
    }
    for (const auto& [name, value] : planned.graph->files)
      rank.executor->write(name, read_from(value));
  });
}

LocalJob::~LocalJob() = default;

// Only the first error is rethrown, since the other ranks' errors follow from the abort.
void LocalJob::on_every_rank(const std::function<void(Rank&)>& work) {
  constexpr std::chrono::milliseconds kPollInterval(50);
  std::once_flag once;
  std::exception_ptr error;
  const auto guarded = [&](Rank& rank, const auto& action) {
    try {
      action();
    } catch (...) {
      std::call_once(once, [&] { error = std::current_exception(); });
      rank.communicator->abort();
    }
  };
  std::vector<std::future<void>> threads;
  threads.reserve(ranks_.size());
  guarded(ranks_[0], [&] {
    for (Rank& rank : ranks_) {
      threads.push_back(
          std::async(std::launch::async, [&] { guarded(rank, [&] { work(rank); }); }));
    }
    if (!poll_) return;
    poll_();
    for (const std::future<void>& thread : threads) {
      while (thread.wait_for(kPollInterval) == std::future_status::timeout) poll_();
    }
  });
  threads.clear();
  if (error) std::rethrow_exception(error);
}

std::vector<StepStats> LocalJob::run(const Arrays& feeds, bool update) {
  check_feeds(PlanAccess::get(plan_), feeds);
  on_every_rank(
      [&](Rank& rank) { rank.stats = rank.executor->run(steps_ + 1, read_from(feeds), {update}); });
  if (update) ++steps_;
  std::vector<StepStats> stats;
  for (const Rank& rank : ranks_) stats.push_back(rank.stats);
  return stats;
}

Arrays LocalJob::read(PortKind kind) {
  Arrays arrays;
  for (Rank& rank : ranks_) assemble(rank.executor->read(kind), arrays);
  add_empty_ports(*PlanAccess::get(plan_).data, kind, {}, arrays);
  return arrays;
}

void LocalJob::write(const Arrays& arrays) {
  for (Rank& rank : ranks_) {
    for (const auto& [name, array] : arrays) rank.executor->write(name, read_from(arrays));
  }
}

}  // namespace shardwright::internal
