// The search behind Mode::kAuto.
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
  // As they were asked for.
  std::shared_ptr<const Ir> graph;
  PlanOptions options;

  Degrees degrees;
  int64_t limit = 0;  // Of the plan's arena; 0 for none.
  bool fits = true;
  int fewest_devices = 0;  // If it does not: the fewest found on which a plan would, or 0.
  std::vector<Rival> rivals;
  int64_t considered = 0;
  int simulated = 0;
  int repeated_nodes = 0;
  bool exact = true;
};

Cluster cluster_of(const PlanOptions& options);

// As `--parallel` takes it; it begins with "marks" where degrees do not say what the cuts are.
std::string parallel_text(const Degrees& degrees);

// Estimates every candidate, and plans and simulates the likeliest. If none fits, the result is the
// nearest miss. The same request always gives the same plan.
Plan search_plan(Planned request);

// Searches if the mode says so. A plan that is past the options' memory is a PlanError.
Plan plan_within_memory(Planned request);

// Returns `plan` if that is within its options' memory, and otherwise throws a PlanError.
Plan require_memory(Plan plan);

// Why a plan that is past `limit` does not fit, and what would.
std::string describe_miss(const Plan& plan, int64_t limit);

}  // namespace shardwright::internal
