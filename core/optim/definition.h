// The one declaration of an optimizer. The planner, the search, checkpoints, the command and the
// Python binding all read it, and none of them knows an optimizer by name.
//
// An update is a graph function, (parameter, gradient, state) -> (parameter, state), written with
// ordinary tensor ops as if for one device. Lion's would be:
//
//   const Tensor gradient = u.gradient * u.scalars.at("clip");
//   const Tensor& momentum = u.state.at("exp_avg");
//   const Tensor direction = ops::sign(momentum * 0.9 + gradient * 0.1);
//   return {u.parameter - direction * u.scalars.at("rate"),
//           {{"exp_avg", momentum * 0.99 + gradient * 0.01}}};
//
// The planner shards those nodes, keeps replicas identical, writes the results in place, and skips
// the write in a step that is not finite.
#pragma once

#include <functional>
#include <limits>
#include <map>

#include "core/graph/tensor.h"
#include "core/optim/optim.h"

namespace shardwright::internal {

using NamedTensors = std::map<std::string, Tensor, std::less<>>;

struct Hyperparameter {
  std::string name;
  // A bool, an int64_t, a double or a list of doubles. A setting has the same type and length.
  Attr default_value;
  // Each number in a setting is at least 0, and below this.
  double below = std::numeric_limits<double>::infinity();
  // For a list, the key of each element in a checkpoint's settings.
  std::vector<std::string> stored_as = {};
};

// A tensor that the optimizer keeps for each parameter, named "<parameter>:<name>". It has the
// parameter's shape and layout, and starts as zeros. An update sees it in the parameter's type,
// even if it is stored in bfloat16.
struct StateTensor {
  std::string name;
  std::function<bool(const Attrs& settings)> is_needed = nullptr;  // Null means always.
};

// The float64 scalars of one step, for one group of parameters.
struct GroupStep {
  const Attrs& settings;
  Tensor rate;
  Tensor clip;   // The factor by which clipping scales every gradient.
  Tensor count;  // The number of updates so far, including this one.
};

struct UpdateOperands {
  const Attrs& settings;
  const NamedTensors& scalars;
  Tensor parameter;
  Tensor gradient;  // Summed over the batch, and not yet clipped.
  NamedTensors state;
  // Only an update that writes in place by itself needs these two.
  Tensor is_finite;                // A bool scalar.
  NamedTensors stored_state = {};  // The state in the type that it is stored in.
};

struct UpdateResults {
  Tensor parameter;
  NamedTensors state = {};
};

struct OptimizerDefinition {
  std::string name;   // As checkpoints store it: "adamw".
  std::string title;  // As messages show it: "AdamW".
  // All but the learning rate. The command's heading shows the first.
  std::vector<Hyperparameter> hyperparameters = {};
  // Throws a ValueError if settings that are each in range do not go together. It may be null.
  std::function<void(const Attrs& settings)> check = nullptr;
  std::vector<StateTensor> state = {};
  // The scalars that all parameters of a group share. They are computed once, in float64, and then
  // rounded to the gradients' type. If this is null, they are "rate" and "clip".
  std::function<NamedTensors(const GroupStep&)> scalars = nullptr;
  std::function<UpdateResults(const UpdateOperands&)> update;
};

// The entries of core/optim/builtin_optimizers.cc.
std::vector<OptimizerDefinition> builtin_optimizers();
// Adds an optimizer for the rest of the process. A name that is taken is a ValueError.
void register_optimizer(OptimizerDefinition definition);
// The built-in optimizers, and then the registered ones.
std::vector<const OptimizerDefinition*> all_optimizers();
// An unknown name is a ValueError.
const OptimizerDefinition& optimizer_named(std::string_view name);

// Whether `name` ends as an optimizer's state tensor does, as "w:exp_avg" does.
bool has_state_suffix(std::string_view name);

// The hyperparameters that a group sets, whether in its named fields or in its `settings`.
Attrs overrides_of(const optim::Group& group);

// How the parameters of one group are updated.
struct UpdateRule {
  const OptimizerDefinition* definition = nullptr;
  Attrs settings;  // A value for every hyperparameter.

  std::vector<std::string> state_names() const;
  bool operator==(const UpdateRule&) const = default;
};

// The rule for the parameters that are in no group. Bad settings are a ValueError.
UpdateRule rule_for(const optim::Optimizer& optimizer);
// The rule for one of the optimizer's groups.
UpdateRule rule_for(const optim::Optimizer& optimizer, const optim::Group& group);

// Whether the group's pattern matches the parameter's name.
bool matches(const optim::Group& group, const std::string& parameter);
// The index of the first group that matches, or the number of groups if none does.
size_t group_of(const optim::Optimizer& optimizer, const std::string& parameter);

}  // namespace shardwright::internal
