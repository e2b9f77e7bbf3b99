// The loss of a language model on tokens that it does not train on.
#pragma once

#include "launcher/job/coordinator.h"
#include "parallel/planned.h"

namespace shardwright::internal {

// It takes the first samples of the files, in order, so that every step and layout sees the same
// ones.
class Validation {
 public:
  // Files that do not suit the plan are a ValueError.
  Validation(const Plan& plan, const data::Tokens& tokens, int64_t most_batches,
             const std::function<void()>& poll);

  // Sends its evaluation plan to a new worker group, which runs the plan `training`.
  void begin(Coordinator& coordinator, const Plan& training);
  // Returns the mean loss over the tokens. No step may be under way.
  double loss(Coordinator& coordinator, int64_t step) const;

 private:
  DataOptions options_;
  TokenData data_;
  int64_t samples_;
  Plan plan_;
  int number_ = 0;  // The number by which the coordinator knows the plan.
};

}  // namespace shardwright::internal
