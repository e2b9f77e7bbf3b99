#include "runtime/local_job.h"

#include <exception>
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

LocalJob::LocalJob(Plan plan, const DeviceFactory& make_device) : plan_(std::move(plan)) {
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
  });
}

LocalJob::~LocalJob() = default;

// The first error is the cause; those of the ranks that it stops are not.
void LocalJob::on_every_rank(const std::function<void(Rank&)>& work) {
  std::once_flag once;
  std::exception_ptr error;
  {
    std::vector<std::jthread> threads;
    for (Rank& rank : ranks_) {
      threads.emplace_back([&] {
        try {
          work(rank);
        } catch (...) {
          std::call_once(once, [&] { error = std::current_exception(); });
          rank.communicator->abort();
        }
      });
    }
  }
  if (error) std::rethrow_exception(error);
}

std::vector<StepStats> LocalJob::run(const Arrays& feeds, bool update) {
  check_feeds(PlanAccess::get(plan_), feeds);
  on_every_rank(
      [&](Rank& rank) { rank.stats = rank.executor->run(steps_ + 1, read_from(feeds), update); });
  if (update) ++steps_;
  std::vector<StepStats> stats;
  for (const Rank& rank : ranks_) stats.push_back(rank.stats);
  return stats;
}

Arrays LocalJob::read(PortKind kind) {
  Arrays arrays;
  for (Rank& rank : ranks_) assemble(rank.executor->read(kind), arrays);
  return arrays;
}

void LocalJob::write(const Arrays& arrays) {
  for (Rank& rank : ranks_) {
    for (const auto& [name, array] : arrays) rank.executor->write(name, read_from(arrays));
  }
}

}  // namespace shardwright::internal
