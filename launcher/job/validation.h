// The loss of a language model on tokens that it does not train on.
#pragma once

#include "launcher/job/coordinator.h"
#include "parallel/planned.h"

namespace shardwright::internal {

// The samples are the files' first, in order, so that every step and layout sees the same ones.
class Validation {
 public:
  // Files that do not suit the plan are a ValueError.
  Validation(const Plan& plan, const data::Tokens& tokens, int64_t most_batches,
             const std::function<void()>& poll);

  // Gives new workers its plan, to go beside the one that they train by.
  void begin(Coordinator& coordinator, const Plan& training);
  // The mean over the tokens. No step may be under way.
  double loss(Coordinator& coordinator, int64_t step) const;

 private:
  DataOptions options_;
  TokenData data_;
  int64_t samples_;
  Plan plan_;
  int number_ = 0;  // The coordinator's, for the plan.
};

}  // namespace shardwright::internal
