#include "parallel/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ostream>
#include <set>

#include "core/graph/marks.h"
#include "core/graph/parallel.h"
#include "core/op/op.h"
#include "parallel/cost/cluster.h"
#include "parallel/planned.h"
#include "parallel/recipes/recipe.h"

namespace shardwright {
namespace {

using internal::TensorAccess;

// The ranks that take part together. Between stages, senders come before receivers.
std::vector<std::vector<int>> groups_of(const internal::Transfer& transfer, int stage_ranks) {
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < stage_ranks; ++rank) {
    if (!std::all_of(transfer.group.begin(), transfer.group.end(),
                     [rank](internal::Axis axis) { return rank / axis.stride % axis.size == 0; })) {
      continue;
    }
    std::vector<int>& group = groups.emplace_back();
    const std::vector<int> members = internal::group_of(rank, transfer.group);
    for (int member : members) group.push_back(transfer.from_stage * stage_ranks + member);
    if (transfer.to_stage == transfer.from_stage) continue;
    for (int member : members) group.push_back(transfer.to_stage * stage_ranks + member);
  }
  return groups;
}

// A model that was built with a layout gives it to a request that names none.
void inherit_layout(internal::Planned& request) {
  const internal::Ir& graph = *request.graph;
  PlanOptions& options = request.options;
  if (graph.parallel.empty() || !options.parallel.empty()) return;
  if (options.mode == Mode::kDataParallel || options.mode == Mode::kStandAlone) {
    request.warnings.push_back(fmt::format(
        "the mode {} ignores the layout that the model was built with; semi_auto obeys it",
        options.mode == Mode::kDataParallel ? "data_parallel" : "stand_alone"));
    return;
  }
  options.parallel = graph.parallel;
  if (options.devices == 1 && !options.devices_given) options.devices = graph.devices;
  options.devices_given = true;
  // On fewer devices, there may be too few replicas for the layout's ZeRO groups.
  const Parallel built = internal::parse_parallel(graph.parallel, graph.devices, INT32_MAX);
  if (built.zero_group > 0 && options.zero_group == 0 && !options.fixed.zero_group)
    options.fixed.zero_group = std::gcd(built.zero_group, options.devices / (built.tp * built.pp));
}

}  // namespace

const PlanOptions& Plan::options() const { return planned_->options; }
int Plan::devices() const { return planned_->data->ranks(); }
int Plan::stages() const {
  return static_cast<int>(planned_->data->stages.size()) * std::max(options().virtual_stages, 1);
}
const std::vector<std::string>& Plan::warnings() const { return planned_->warnings; }

std::vector<Box> Plan::boxes(const Tensor& tensor, int rank) const {
  if (rank < 0 || rank >= devices()) {
    throw ValueError(
        fmt::format("the plan has ranks 0 to {}, and no rank {}", devices() - 1, rank));
  }
  const auto place = planned_->places.find(TensorAccess::value(tensor));
  if (TensorAccess::ir(tensor) != planned_->live_graph.lock() || place == planned_->places.end()) {
    throw ValueError(fmt::format("the tensor \"{}\" is not part of this plan", tensor.name()));
  }
  const auto& [stage, layout] = place->second;
  const internal::PlanData& data = *planned_->data;
  if (rank / data.stage_ranks != stage % std::ssize(data.stages)) return {};
  std::vector<Box> boxes;
  for (int t = 0; t < (has_micro_batch_axis(sharded_axes(layout)) ? data.micro_batches : 1); ++t) {
    for (internal::ShardBox& box : shard_boxes(layout, {rank % data.stage_ranks, t}))
      boxes.push_back(std::move(box.global));
  }
  return boxes;
}

std::vector<CollectiveInfo> Plan::collectives(std::string_view phase) const {
  if (!std::set<std::string_view>{"prologue", "forward", "backward", "epilogue"}.contains(phase)) {
    throw ValueError(
        fmt::format("the phases are prologue, forward, backward and epilogue, not \"{}\"", phase));
  }
  std::vector<CollectiveInfo> found;
  for (const internal::Transfer& transfer : planned_->data->transfers) {
    if (describe(transfer.phase) != phase || transfer.kind == internal::TransferKind::kSlice)
      continue;
    found.push_back(
        {describe(transfer.kind), transfer.name, groups_of(transfer, planned_->data->stage_ranks)});
  }
  return found;
}

int64_t Plan::peak_bytes() const {
  int64_t peak = 0;
  for (const internal::Stage& stage : planned_->data->stages) {
    for (const internal::Program& program : stage.programs)
      peak = std::max(peak, program.arena_bytes);
  }
  return peak;
}

std::ostream& operator<<(std::ostream& stream, const Plan& plan) {
  return stream << plan.to_string();
}

const std::shared_ptr<internal::Ir>& internal::graph_of(const std::vector<Tensor>& outputs) {
  if (outputs.empty()) throw ValueError("a plan needs at least one output");
  const std::shared_ptr<internal::Ir>& graph = TensorAccess::ir(outputs[0]);
  for (const Tensor& output : outputs) {
    if (TensorAccess::ir(output) != graph)
      throw ValueError("a plan's outputs must belong to one graph");
  }
  return graph;
}

// A cluster's file is read here once, and not again for each of a search's trials or an evaluation
// plan.
PlanOptions internal::with_gpu_of_cluster(PlanOptions options) {
  if (options.cluster.empty()) return options;
  const Cluster cluster = find_cluster(options.cluster);
  if (cluster.device == DeviceKind::kCuda)
    options.gpu = {cluster.name, cluster.architecture, cluster.memory};
  return options;
}

internal::Planned internal::request_for(const std::vector<Tensor>& outputs,
                                        const PlanOptions& options) {
  const std::shared_ptr<Ir>& graph = graph_of(outputs);
  Planned request{.options = with_gpu_of_cluster(options),
                  .graph = snapshot(graph),
                  .live_graph = graph,
                  .outputs = values_of(outputs)};
  inherit_layout(request);
  return request;
}

Plan plan(const std::vector<Tensor>& outputs, const PlanOptions& options) {
  return internal::plan_within_memory(internal::request_for(outputs, options));
}

Plan plan(const Tensor& loss, const PlanOptions& options) {
  return plan(std::vector<Tensor>{loss}, options);
}

}  // namespace shardwright
