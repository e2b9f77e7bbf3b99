// The passes over a graph for one device, in the order in which the planner runs them.
#pragma once

#include <vector>

#include "core/optim/optim.h"
#include "core/passes/parameter_types.h"
#include "core/passes/rewriter.h"
#include "core/passes/simplify.h"

namespace shardwright::internal {

// Turns (x @ w) * c into (x * c) @ w where x is much narrower than the result, as after a LoRA
// adapter's second matrix. The matmul can then add into a sum, and its gradients need no pass over
// the wide tensor either. The values in `roots` stay as they are.
Rewritten hoist_matmul_scales(Ir ir, const std::vector<int>& roots);

// Sets the types of a forward graph. Whatever the precision, an op that is neither a view nor a
// matmul computes on bfloat16 inputs in float32, and rounds once. A parameter that `held` names
// gets that type, and its readers see the type that it had.
Rewritten apply_precision(Ir ir, Precision precision, const ParameterTypes& held = {});

struct Gradient {
  int parameter = 0;
  int value = 0;  // On the parameter's stage, in its layout.
};

// Adds the backward pass of a scalar `loss`. Each of its nodes has its forward node's stage and
// family, and the gradients that enter and leave a family are `like` the values they belong to.
// A trainable parameter that the loss does not depend on has no gradient.
std::vector<Gradient> differentiate(const std::shared_ptr<Ir>& ir, int loss);

// The input that says how many updates the optimizer has made before this step.
constexpr std::string_view kUpdatesInput = "$updates";

// The scalars that a step reports. All are on one stage, so that one rank can report them.
struct StepScalars {
  int loss = 0;
  int grad_norm = 0;  // Before clipping.
  int learning_rate = 0;
  int updated = 0;  // A bool, which is false in a bad step.
  // The gradient norm, or infinity in a bad step. Other stages need only this to clip and to skip.
  int checked_norm = 0;
};

// Adds clipping to `clip_norm`, unless that is 0, the optimizer's state, and the updates. Settings
// out of range are a ValueError. A step is bad, and updates nothing, if the loss or the gradient
// norm is not finite, or if one of `writes` would change an element to a value that is not.
// `state_dtype` is `optimizer_dtype` of the plan's options.
StepScalars add_optimizer(const std::shared_ptr<Ir>& ir, int loss,
                          const std::vector<Gradient>& gradients, const std::vector<Write>& writes,
                          const optim::Optimizer& optimizer, double clip_norm, DType state_dtype);

// Which composites to decompose. Each choice includes the one before it.
enum class Decomposition : uint8_t {
  kMatmuls,     // Those with matmuls among their parts, which must each get a precision.
  kNoGradient,  // Those that are differentiated through their parts.
  kAll,
};

bool has_composites(const Ir& ir, Decomposition which = Decomposition::kAll);
// Replaces each chosen composite by its parts, which take over its origin.
Rewritten decompose_composites(Ir ir, Decomposition which = Decomposition::kAll);

}  // namespace shardwright::internal
