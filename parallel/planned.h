// What lies behind a Plan.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/device/target.h"
#include "core/graph/ir.h"
#include "kernels/slow_node.h"
#include "parallel/plan.h"
#include "parallel/plan/feeds.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// What the planner decided for one of the user's nodes.
struct Decision {
  int node = 0;
  std::string name;
  std::string op;
  int stage = 0;
  TensorLayout layout;  // Of its first output.
  bool recompute = false;
  std::string reason;
  std::string notes;  // The names of its inputs and outputs, and the attributes added to it.
};

// What makes a plan an evaluation plan; see parallel/step/evaluation_plan.h.
struct Evaluation {
  std::shared_ptr<const PlanData> training_plan;
  // Its own outputs come first. The rest are the training plan's, which steer the shardings and are
  // then dropped.
  size_t outputs = 0;
  bool training = false;
};

struct SearchReport;

struct Planned {
  PlanOptions options;
  std::optional<Evaluation> evaluation;
  bool one_stage = false;  // Whether all marked stages share all the devices.
  bool is_trial = false;   // One of a search's, which is checked only if it wins.
  int64_t gpu_memory = 0;  // If it is not 0, a search takes each GPU to have so much.
  // If a search chose its options, and marked its graph.
  std::shared_ptr<const SearchReport> search;
  // The request as it was made, if its `parallel` has since become marks and options.
  std::shared_ptr<const Planned> original;
  std::string parallel;  // The degrees that its marks stand for, if those are known.
  // What workers get. Output i of the plan is the kOutput port named output_name(i).
  std::shared_ptr<const PlanData> data;
  // The user's graph and marks as they were. Its `arrays` are the parameters that the plan does
  // not initialise, and that whoever runs it must load.
  std::shared_ptr<const Ir> graph;
  std::weak_ptr<const Ir> live_graph;
  std::vector<int> outputs;
  // Every input that must be fed, as the user declared it.
  std::map<std::string, TensorType, std::less<>> inputs;
  std::vector<IdRange> id_ranges;

  std::vector<Decision> decisions;
  std::map<int, std::pair<int, TensorLayout>> places;  // The stage and layout of users' values.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::vector<SlowNode> slow_nodes;
  // In place of the target's, so that a test can chunk a small graph.
  std::optional<HeadChunkLimits> chunk_limits;
};

inline std::string output_name(size_t index) { return "$output" + std::to_string(index); }

inline bool obeys_marks(const PlanOptions& options) {
  return options.mode == Mode::kSemiAuto || options.mode == Mode::kAuto;
}

// The graph of a plan's outputs, which must be at least one, and all of that graph.
const std::shared_ptr<Ir>& graph_of(const std::vector<Tensor>& outputs);

// The options, with the `gpu` of the cluster that they name, if any.
PlanOptions with_gpu_of_cluster(PlanOptions options);

// For the graph and its marks as they now are.
Planned request_for(const std::vector<Tensor>& outputs, const PlanOptions& options);

// What a plan with these options may assume of its devices.
Target target_of(const PlanOptions& options);

// Throws a ValueError for an option out of range, and a PlanError for a loss that is no scalar.
void check_request(const Ir& graph, const std::vector<int>& outputs, const PlanOptions& options);

// Fills in the rest of a request.
Plan fulfil(Planned request);

// Plans a graph whose marks no longer change. It searches nothing, whatever the mode.
Plan make_plan(std::shared_ptr<const Ir> graph, std::vector<int> outputs,
               const PlanOptions& options, std::weak_ptr<const Ir> live_graph = {},
               std::optional<Evaluation> evaluation = std::nullopt);

// The plan behind `forward`, with no optimizer. Where the devices cannot be shared out among the
// stages as the marks need, every stage runs on all of them.
Plan make_forward_plan(const std::shared_ptr<const Ir>& graph, const std::vector<int>& outputs,
                       PlanOptions options);

// The value that one of the planner's passes gave, as text.
struct PassPrint {
  std::string pass;
  std::string text;
};

// Runs the passes that made `plan` again, and prints their results in order.
std::vector<PassPrint> print_passes(const Plan& plan);

struct PlanAccess {
  static Plan make(std::shared_ptr<const Planned> planned) { return Plan(std::move(planned)); }
  static const Planned& get(const Plan& plan) { return *plan.planned_; }
};

}  // namespace shardwright::internal
