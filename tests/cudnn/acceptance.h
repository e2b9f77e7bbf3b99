// Asks the real cuDNN, under with-fake-gpus, whether it takes a plan's calls. Nothing is run, and
// none of the plan's memory is allocated.
#pragma once

#include <string>
#include <vector>

#include "core/device/call.h"
#include "parallel/plan.h"
#include "tests/files.h"
#include "tests/kernels/scoped_variable.h"

namespace shardwright::internal {

// What the stand-ins report for as long as it lives.
class StandInLog {
 public:
  // The lines that begin with `prefix`, among those written since the last call.
  std::vector<std::string> take(std::string_view prefix);

 private:
  ScratchFolder folder_;
  std::string file_ = folder_.write("log", "");
  ScopedVariable variable_{"FAKE_GPU_LOG", file_};
};

// Adds the attention and convolution calls of all ranks that differ from those in `calls`.
void add_cudnn_calls(const Plan& plan, std::vector<Call>& calls);

// A line for each call that cuDNN refuses, or that needs more than its planned workspace. The calls
// must differ, since a device prepares equal ones once.
std::vector<std::string> refusals_of(const std::vector<Call>& calls);

}  // namespace shardwright::internal
