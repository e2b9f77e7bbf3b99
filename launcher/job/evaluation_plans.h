// The side plans of a running job, made when tensors are first asked for.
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
  int number = 0;  // The coordinator's.
};

class EvaluationPlans {
 public:
  EvaluationPlans(Plan training_plan, Coordinator& coordinator, GraphLock lock);

  // The tensors' values. One of another graph is a ValueError.
  std::vector<int> values_of(const std::vector<Tensor>& tensors);
  // Throws a ValueError unless every feed is for an input, which may be newer than the plan.
  void check_names(const Arrays& feeds);

  // As far as it has been seen.
  std::shared_ptr<const Ir> graph() const { return graph_; }

  // A plan that the workers have, with these outputs. It lasts until the next call.
  const EvaluationPlan& get(std::vector<int> values, bool training);

 private:
  void with_live_graph(const std::function<void()>& work) const;
  void catch_up();
  void require_held(const Planned& evaluation) const;

  Plan training_plan_;
  Coordinator& coordinator_;
  GraphLock lock_;
  std::shared_ptr<const Ir> graph_;  // The host's, and the nodes that have been seen since.
  std::list<EvaluationPlan> plans_;  // The last one used is first.
};

}  // namespace shardwright::internal
