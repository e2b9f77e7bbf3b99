#include "launcher/job/evaluation_plans.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "parallel/plan/evaluation_plan.h"

namespace shardwright::internal {
namespace {

// Each holds memory for its activations on every worker.
constexpr size_t kMaxSidePlans = 8;

}  // namespace

SidePlans::SidePlans(Plan host, Coordinator& coordinator, GraphLock lock)
    : host_(std::move(host)),
      coordinator_(coordinator),
      lock_(std::move(lock)),
      graph_(PlanAccess::get(host_).graph) {}

std::vector<int> SidePlans::values_of(const std::vector<Tensor>& tensors) {
  const std::shared_ptr<const Ir> live = PlanAccess::get(host_).live_graph.lock();
  std::vector<int> values;
  for (const Tensor& tensor : tensors) {
    const std::shared_ptr<Ir>& graph = TensorAccess::ir(tensor);
    const int value = values.emplace_back(TensorAccess::value(tensor));
    if (graph != live) {
      with_live_graph([&] {
        throw ValueError(describe(graph->producer(value).origin) +
                         ": this tensor belongs to another graph than the one that the job runs");
      });
    }
    if (value >= std::ssize(graph_->values)) catch_up();
  }
  return values;
}

void SidePlans::check_names(const Arrays& feeds) {
  for (const auto& [name, feed] : feeds) {
    if (!is_input(*graph_, name)) catch_up();
    check_input_name(*graph_, name);
  }
}

const SidePlan& SidePlans::get(std::vector<int> values, bool training) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  const auto known = std::ranges::find_if(plans_, [&](const SidePlan& side) {
    return side.training == training && side.values == values;
  });
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return plans_.front();
  }

  const Plan plan = plan_beside(host_, graph_, values, training);
  const Planned& planned = PlanAccess::get(plan);
  require_held(planned);
  if (plans_.size() == kMaxSidePlans) {
    coordinator_.forget(plans_.back().number);
    plans_.pop_back();
  }
  const int number = coordinator_.add_side_plan(planned.data);
  coordinator_.write_given(*graph_, number);
  return plans_.emplace_front(SidePlan{std::move(values), training, plan, number});
}

void SidePlans::with_live_graph(const std::function<void()>& work) const {
  lock_ ? lock_(work) : work();
}

void SidePlans::catch_up() {
  std::shared_ptr<const Ir> later;
  with_live_graph([&] {
    const auto live = std::const_pointer_cast<Ir>(PlanAccess::get(host_).live_graph.lock());
    if (live && live->nodes.size() > graph_->nodes.size()) later = snapshot(live);
  });
  if (later) graph_ = extended(*graph_, *later);
}

void SidePlans::require_held(const Planned& side) const {
  const Ir& planned = *PlanAccess::get(host_).graph;
  for (const Stage& stage : side.data->stages) {
    for (const Port& port : stage.ports) {
      if (port.kind != PortKind::kParameter || planned.sources.contains(port.name)) continue;
      throw ValueError(describe_source(*graph_, port.name) +
                       ": it was made after the plan, so this job does not hold it. Plan and "
                       "launch again, or make it a constant.");
    }
  }
}

}  // namespace shardwright::internal
