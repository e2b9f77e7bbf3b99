// The evaluation plans of a running job: forward plans that read the training plan's parameters in
// place. Each is made when its tensors are first asked for.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "launcher/job/coordinator.h"
#include "parallel/planned.h"

namespace shardwright::internal {

using GraphLock = std::function<void(const std::function<void()>&)>;

struct EvaluationPlan {
  std::vector<int> values;  // Its outputs, ascending.
  bool training = false;
  Plan plan;
  int number = 0;  // The number by which the coordinator knows it.
};

class EvaluationPlans {
 public:
  EvaluationPlans(Plan training_plan, Coordinator& coordinator, GraphLock lock);

  // Returns the tensors' value numbers. A tensor of another graph is a ValueError.
  std::vector<int> values_of(const std::vector<Tensor>& tensors);
  // Throws a ValueError unless every feed is for an input, which may be newer than the plan.
  void check_names(const Arrays& feeds);

  // The user's graph, as of the last call that looked for new nodes.
  std::shared_ptr<const Ir> graph() const { return graph_; }

  // Returns a plan with these outputs, which the workers have loaded. The reference lasts until the
  // next call.
  const EvaluationPlan& get(std::vector<int> values, bool training);

 private:
  void with_live_graph(const std::function<void()>& work) const;
  void catch_up();
  void require_held(const Planned& evaluation) const;

  Plan training_plan_;
  Coordinator& coordinator_;
  GraphLock lock_;
  // The training plan's graph, and the nodes that the user has added since.
  std::shared_ptr<const Ir> graph_;
  std::list<EvaluationPlan> plans_;  // The most recently used comes first.
};

}  // namespace shardwright::internal
