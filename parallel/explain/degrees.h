// A plan's layout as degrees of parallelism, also where marks and not degrees made the plan.
#pragma once

#include <string>

#include "parallel/plan.h"

namespace shardwright::internal {

struct LayoutText {
  std::string degrees;  // As `--parallel` takes them: "dp=2,tp=2,pp=1,...".
  // Empty if the degrees define the plan. Otherwise it says that they were derived from the plan's
  // shardings, and what they leave out.
  std::string caveat;

  std::string to_string() const { return caveat.empty() ? degrees : degrees + " (" + caveat + ")"; }
};

LayoutText layout_text_of(const Plan& plan);

// For a runner-up of the search. One that is sharded op by op has no dp or tp, and says so.
std::string describe_candidate(const std::string& parallel);

}  // namespace shardwright::internal
