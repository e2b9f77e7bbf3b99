// Running a plan in this process, with ranks as threads.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "parallel/plan.h"

namespace shardwright {

struct Verification {
  bool ok = false;  // Whether `error` is within `tolerance`.
  // The largest difference from one device, as a share of the largest magnitude of its kind:
  // outputs, gradients, the gradient norm, or weights. A kind that is all below 1e-14 counts as 0.
  double error = 0;
  double tolerance = 1e-9;
  std::string worst;  // Where it is, as in `gradient of "w1" at step 1`.
};

// Plans the same graph in float64 for the CPU, once as `plan` shards it and once for one device,
// and compares them over `steps` steps on `feeds`. `poll` is called about every 50 ms while the
// ranks run, and what it throws leaves the call.
Verification verify(const Plan& plan, const Arrays& feeds, int steps = 1,
                    const std::function<void()>& poll = {});

// Computes `outputs` with dropout off, on the kind of device that `launch` would choose. Where the
// devices cannot be shared out among the stages as the marks need, every stage runs on all of them.
std::vector<Array> forward(const std::vector<Tensor>& outputs, const Arrays& feeds,
                           int devices = 1);
// Computes `outputs` under any options. Their optimizer is ignored. A GPU can be used with one
// device only.
std::vector<Array> forward(const std::vector<Tensor>& outputs, const Arrays& feeds,
                           const PlanOptions& options);
// The outputs of a plan that has no optimizer.
std::vector<Array> forward(const Plan& plan, const Arrays& feeds,
                           const std::function<void()>& poll = {});

}  // namespace shardwright
