// The search behind Mode::kAuto. It picks the layout with the least predicted step time that fits
// in memory, and returns it as marks and options, so its plan is made and checked as any other is.
//
// The method is Alpa's hierarchy of intra-operator and inter-operator parallelism, with variable
// elimination (a dynamic program, as in OptCNN) where Alpa solves an integer program:
//
//   1. search_graph.h  folds the copies of a repeated block into one, and profiles each op once.
//   2. meshes.h        lists the ways to factor a stage's ranks into dp, ep, cp and tp.
//   3. axis_roles.h    shards every op on each such mesh; shardings.h does so on other meshes.
//   4. candidates.h    combines those with pipelines, micro-batches, ZeRO and recomputation. It
//                      estimates each combination, and prunes by lower bounds (branch and bound).
//   5. search.cc       plans and simulates the likeliest few. Each such trial corrects the
//                      estimates of the candidates that share its mesh.
//
// Take a transformer on 4 devices. Without a pipeline the meshes include dp=4, dp=2,tp=2 and tp=4;
// with pp=2 they include dp=2 and tp=2. Say that dp=4 is estimated at 1.0 s and dp=2,tp=2 at 1.1 s,
// and that both fit. Both get a trial. If dp=4 is simulated at 1.2 s and the other at 1.15 s, every
// other candidate on the mesh dp=4 now counts as 20% slower than its estimate. Unless one of them
// could still beat 1.15 s, dp=2,tp=2 wins.
#pragma once

#include "parallel/cost/cluster.h"
#include "parallel/cost/simulate.h"
#include "parallel/planned.h"

namespace shardwright::internal {

// A plan that the search passed over.
struct Rival {
  std::string parallel;
  StepTime time;
  int64_t bytes = 0;
  bool simulated = false;  // Otherwise its figures are estimates.
  int64_t limit = 0;       // Of its arena; 0 for none.
};

struct SearchReport {
  // The graph and the options as they were before the search.
  std::shared_ptr<const Ir> graph;
  PlanOptions options;

  Degrees degrees;
  int64_t limit = 0;  // Of the plan's arena; 0 for none.
  bool fits = true;
  int fewest_devices = 0;  // If nothing fits, the fewest devices that would do, or 0.
  std::vector<Rival> rivals;
  int64_t considered = 0;  // The candidates that were listed.
  int simulated = 0;       // The candidates that had a trial.
  int repeated_nodes = 0;  // The nodes that were sharded as an earlier copy was.
  bool exact = true;       // Whether every choice of shardings was the best by estimate.
};

Cluster cluster_of(const PlanOptions& options);

// The options' `fixed`, and each of their choices that is not its default.
Degrees fixed_choices(const PlanOptions& options);

// As `--parallel` takes it; it begins with "marks" where degrees do not say what the shardings are.
std::string parallel_text(const Degrees& degrees);

// Estimates every candidate, and plans and simulates the likeliest. If none fits, the result is the
// nearest miss. The same request always gives the same plan.
Plan search_plan(Planned request);

// Returns `plan` if that is within its options' memory, and otherwise throws a PlanError.
Plan require_memory(Plan plan);

// Why a plan that is past `limit` does not fit, and what would.
std::string describe_miss(const Plan& plan, int64_t limit);

}  // namespace shardwright::internal
