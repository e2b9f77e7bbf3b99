#include "parallel/explain/throughput.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <unordered_map>

#include "core/op/op.h"
#include "core/passes/attention/recognize.h"
#include "parallel/plan/batch_sizes.h"
#include "parallel/search/op_profile.h"

namespace shardwright::internal {
namespace {

// A figure for each of 16-, 32- and 64-bit floats.
using ByWidth = std::array<double, 3>;

// The dense peaks of the SXM cards, by architecture. Float32 is without TF32.
constexpr std::array<std::pair<int, ByWidth>, 2> kDataSheetPeaks = {
    {{80, {312e12, 19.5e12, 19.5e12}},  // A100
     {90, {989e12, 67e12, 67e12}}}};    // H100 and H200

size_t width_index(DType dtype, Precision precision) {
  if (precision == Precision::kFp64 || dtype == DType::kFloat64) return 2;
  return precision == Precision::kBf16Mixed || size_of(dtype) <= 2 ? 0 : 1;
}

// For each value, whether the backward pass computes its gradient: it must depend on a trained
// parameter, and the loss on it. So a frozen weight, as under LoRA, costs no weight gradient.
std::vector<bool> values_with_gradients(const Ir& ir, int loss) {
  std::vector<bool> is_trained(ir.values.size());
  for (const Node& node : ir.nodes) {
    const bool trained = is_trainable(node) ||
                         (!node.op->is(kDetached) &&
                          std::ranges::any_of(node.inputs, [&](int v) { return is_trained[v]; }));
    for (int output : node.outputs) is_trained[output] = trained && is_float(ir.type(output).dtype);
  }
  std::vector<bool> has_gradient(ir.values.size());
  has_gradient[loss] = is_trained[loss];
  for (auto node = ir.nodes.rbegin(); node != ir.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](int v) { return has_gradient[v]; })) continue;
    for (int input : node->inputs) has_gradient[input] = is_trained[input];
  }
  return has_gradient;
}

double model_flops_of(const OpProfile& profile) {
  // Fused attention computes its scores again in the backward pass, which is no model's work.
  double flops = profile.forward.attention_flops * (profile.backward.attention_flops > 0 ? 3 : 1);
  for (const PassWork* pass : {&profile.forward, &profile.backward}) {
    for (const auto& [batch, m, n, k] : pass->matmuls) flops += 2 * batch * m * n * k;
  }
  return flops;
}

// It counts the user's graph and not the plan, so that every layout of a model has the same count.
ByWidth count_model_flops(const Planned& planned) {
  const bool trains = planned.options.optimizer.has_value();
  const EstimatedGraph estimated = graph_for_estimates(*planned.graph, planned.outputs, trains);
  const Ir& ir = *estimated.ir;
  const std::vector<bool> has_gradient = trains ? values_with_gradients(ir, estimated.outputs[0])
                                                : std::vector<bool>(ir.values.size());
  // With these options attention is always fused, whatever the plan's device can do.
  const PlanOptions one_cpu;
  std::unordered_map<std::string, double> known;
  ByWidth flops = {};
  for (const Node& node : ir.nodes) {
    if (node.inputs.empty() || (!node.op->is(kMatrix) && !node.op->composite_fn)) continue;
    const bool is_differentiated =
        std::ranges::any_of(node.outputs, [&](int v) { return has_gradient[v]; });
    std::vector<bool> wanted;
    std::string form = fmt::format("{} {}", fmt::ptr(node.op), describe(node.attrs));
    for (int input : node.inputs) {
      wanted.push_back(is_differentiated && has_gradient[input]);
      form += describe(ir.type(input)) + (wanted.back() ? "+" : "-");
    }
    const auto [entry, is_new] = known.try_emplace(form);
    if (is_new) entry->second = model_flops_of(profile_op(ir, node, wanted, one_cpu));
    flops[width_index(ir.type(node.outputs[0]).dtype, planned.options.precision)] += entry->second;
  }
  return flops;
}

}  // namespace

Throughput throughput_of(const Planned& planned, const Cluster& cluster, double step_seconds) {
  Throughput result;
  std::tie(result.batch, result.seq) = batch_and_seq(*planned.graph);
  const ByWidth flops = count_model_flops(planned);
  result.model_flops = flops[0] + flops[1] + flops[2];

  // The peak is that of the type in which most of the FLOPs are.
  const size_t width = result.model_flops > 0
                           ? static_cast<size_t>(std::ranges::max_element(flops) - flops.begin())
                           : width_index(DType::kFloat32, planned.options.precision);
  const Rates& rates = cluster.rates;
  const bool is_tf32 = width == 1 && rates.matrix_tf32 > 0;
  double rate = is_tf32 ? rates.matrix_tf32
                        : ByWidth{rates.matrix_16, rates.matrix_32, rates.matrix_64}[width];
  for (const auto& [architecture, peaks] : kDataSheetPeaks) {
    const double peak = is_tf32 ? peaks[0] / 2 : peaks[width];
    // A cluster's file that is quicker than the data sheet describes some other card.
    if (cluster.architecture != architecture || rate > peak) continue;
    rate = peak;
    result.is_data_sheet_peak = true;
  }
  // A CPU cluster's rates are those of one core, and a node's workers share all its cores.
  const int devices = planned.data->ranks();
  result.peak_flops =
      rate * (cluster.cores > 0 ? cluster.cores * std::min(cluster.nodes, devices) : devices);
  if (step_seconds > 0) {
    result.tokens_per_s = static_cast<double>(result.batch * result.seq) / step_seconds;
    result.mfu = result.model_flops / step_seconds / result.peak_flops;
  }
  return result;
}

}  // namespace shardwright::internal
