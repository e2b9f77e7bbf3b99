// The degrees of a marked graph are read off its shardings:
//
//   dp  counts the ranks that shard an input's batch.
//   tp  counts the other ranks that shard both parameters and activations.
//   cp  counts the ranks that shard activations but no parameter, as along a sequence.
//
// So on 8 ranks, x[8/2@4, 64] times w[64, 256/4@1] is dp=2,tp=4. Where ops differ, each degree is
// the largest that any op has.
#include "parallel/explain/degrees.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/op/op.h"
#include "parallel/plan/batch_sizes.h"
#include "parallel/search/search.h"

namespace shardwright::internal {
namespace {

// How `Plan::parallel` begins where degrees do not define the plan.
constexpr std::string_view kMarksPrefix = "marks,";

// How many shards `axes` make among the ranks that agree on all of `fixed`.
int64_t shards_apart_from(const AxisList& axes, const AxisList& fixed) {
  int64_t shards = 1;
  for (const Axis axis : device_axes(axes)) {
    int64_t size = axis.size;
    for (const Axis other : fixed) {
      const int64_t low = std::max(axis.stride, other.stride);
      const int64_t high = std::min(axis.stride * axis.size, other.stride * other.size);
      if (high > low) size /= std::gcd(size, high / low);
    }
    shards *= size;
  }
  return shards;
}

// The device axes that shard the inputs' batch, and those that shard their sequences too.
struct InputAxes {
  AxisList batch;
  AxisList batch_and_sequence;
};

// Of all the layouts in which ranks read an input that has a batch, the one with most shards
// counts. Another may be whole, as the ids are for an embedding that is sharded by its columns.
InputAxes input_axes_of(const Planned& planned) {
  const auto shards_of = [](const InputAxes& axes) {
    return std::pair(block_count(axes.batch), block_count(axes.batch_and_sequence));
  };
  InputAxes most;
  for (const Stage& stage : planned.data->stages) {
    for (const Port& port : stage.ports) {
      if (port.kind != PortKind::kFeed || !planned.inputs.contains(port.name)) continue;
      const int64_t batch_dim = batch_dim_of(*planned.graph, port.name);
      if (batch_dim < 0 || port.layout.dims.empty()) continue;
      // The last dimension of an input of floats holds its features, which tp shards.
      TensorLayout samples = port.layout;
      if (is_float(port.dtype) && batch_dim + 1 < std::ssize(samples.dims)) samples.dims.pop_back();
      const InputAxes axes = {device_axes(sharded_axes(samples.dims[batch_dim])),
                              device_axes(sharded_axes(samples))};
      if (shards_of(axes) > shards_of(most)) most = axes;
    }
  }
  return most;
}

Recompute recompute_of(const Planned& planned) {
  if (planned.search) return planned.search->degrees.recompute.value_or(Recompute::kNone);
  Recompute amount = Recompute::kNone;
  for (const Decision& decision : planned.decisions) {
    if (!decision.recompute) continue;
    if (planned.graph->nodes[decision.node].op->is(kMatrix)) return Recompute::kFull;
    amount = Recompute::kSelective;
  }
  return amount;
}

LayoutText derive_layout(const Planned& planned) {
  const PlanOptions& options = planned.options;
  const InputAxes inputs = input_axes_of(planned);
  int64_t parameter_shards = 1;
  int64_t activation_shards = 1;
  bool shards_weights_by_batch = false;
  for (const Decision& decision : planned.decisions) {
    AxisList axes = sharded_axes(decision.layout);
    axes.insert(axes.end(), decision.layout.partial.begin(), decision.layout.partial.end());
    const int64_t shards = shards_apart_from(axes, inputs.batch_and_sequence);
    const bool is_weight = is_variable(planned.graph->nodes[decision.node]);
    int64_t& most = is_weight ? parameter_shards : activation_shards;
    most = std::max(most, shards);
    shards_weights_by_batch |= is_weight && shards < block_count(device_axes(axes));
  }

  // Each degree takes its share of the ranks that the earlier ones have left.
  int64_t left = planned.data->stage_ranks;
  const auto take = [&](int64_t shards) {
    const int64_t degree = std::gcd(left, shards);
    left /= degree;
    return static_cast<int>(degree);
  };
  Degrees degrees;
  const int dp = take(block_count(inputs.batch));
  const int sequence = take(block_count(inputs.batch_and_sequence) / dp);
  // ZeRO shards the storage of parameters further than any op reads them.
  const int tp =
      take(options.zero > 0 ? std::gcd(parameter_shards, activation_shards) : parameter_shards);
  degrees.dp = dp;
  degrees.tp = tp;
  degrees.cp = sequence * take(std::max<int64_t>(activation_shards / tp, 1));
  degrees.pp = static_cast<int>(planned.data->stages.size());
  degrees.virtual_stages = std::max(options.virtual_stages, 1);
  degrees.num_micro_batches = options.num_micro_batches;
  degrees.recompute = recompute_of(planned);
  degrees.zero = options.zero;
  degrees.zero_group = options.zero_group;
  degrees.pipeline_schedule = options.pipeline_schedule;

  LayoutText text = {describe(degrees), ""};
  if (planned.data->stage_ranks == 1) return text;
  text.caveat = planned.search ? "derived from the shardings that the search chose op by op"
                               : "derived from the plan's shardings";
  if (shards_weights_by_batch && options.zero == 0)
    text.caveat += "; some weights are also sharded across the ranks that share out the data";
  if (left > 1) text.caveat += fmt::format("; all of it is replicated {} times", left);
  return text;
}

}  // namespace

LayoutText layout_text_of(const Plan& plan) {
  const std::string parallel = plan.parallel();
  return parallel.starts_with(kMarksPrefix) ? derive_layout(PlanAccess::get(plan))
                                            : LayoutText{parallel, ""};
}

std::string describe_candidate(const std::string& parallel) {
  return parallel.starts_with(kMarksPrefix) ? parallel.substr(kMarksPrefix.size()) + " (op by op)"
                                            : parallel;
}

}  // namespace shardwright::internal
