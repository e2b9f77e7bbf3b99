#include "launcher/job/evaluation_plans.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "parallel/step/evaluation_plan.h"

namespace shardwright::internal {
namespace {

// The number is limited because each plan holds memory for its activations on every worker.
constexpr size_t kMaxEvaluationPlans = 8;

}  // namespace

EvaluationPlans::EvaluationPlans(Plan training_plan, Coordinator& coordinator, GraphLock lock)
    : training_plan_(std::move(training_plan)),
      coordinator_(coordinator),
      lock_(std::move(lock)),
      graph_(PlanAccess::get(training_plan_).graph) {}

std::vector<int> EvaluationPlans::values_of(const std::vector<Tensor>& tensors) {
  const std::shared_ptr<const Ir> live = PlanAccess::get(training_plan_).live_graph.lock();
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

void EvaluationPlans::check_names(const Arrays& feeds) {
  for (const auto& [name, feed] : feeds) {
    if (!is_input(*graph_, name)) catch_up();
    check_input_name(*graph_, name);
  }
}

const EvaluationPlan& EvaluationPlans::get(std::vector<int> values, bool training) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  const auto known = std::ranges::find_if(plans_, [&](const EvaluationPlan& evaluation) {
    return evaluation.training == training && evaluation.values == values;
  });
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return plans_.front();
  }

  const Plan plan = plan_evaluation(training_plan_, graph_, values, training);
  const Planned& planned = PlanAccess::get(plan);
  require_held(planned);
  if (plans_.size() == kMaxEvaluationPlans) {
    coordinator_.forget(plans_.back().number);
    plans_.pop_back();
  }
  const int number = coordinator_.add_evaluation_plan(planned.data);
  coordinator_.write_given(*graph_, number);
  return plans_.emplace_front(EvaluationPlan{std::move(values), training, plan, number});
}

void EvaluationPlans::with_live_graph(const std::function<void()>& work) const {
  lock_ ? lock_(work) : work();
}

void EvaluationPlans::catch_up() {
  std::shared_ptr<const Ir> later;
  with_live_graph([&] {
    const auto live =
        std::const_pointer_cast<Ir>(PlanAccess::get(training_plan_).live_graph.lock());
    if (live && live->nodes.size() > graph_->nodes.size()) later = snapshot(live);
  });
  if (later) graph_ = extended(*graph_, *later);
}

void EvaluationPlans::require_held(const Planned& evaluation) const {
  const Ir& planned = *PlanAccess::get(training_plan_).graph;
  for (const Stage& stage : evaluation.data->stages) {
    for (const Port& port : stage.ports) {
      if (port.kind != PortKind::kParameter || planned.sources.contains(port.name)) continue;
      throw ValueError(describe_source(*graph_, port.name) +
                       ": it was made after the plan, so this job does not hold it. Plan and "
                       "launch again, or make it a constant.");
    }
  }
}

}  // namespace shardwright::internal
