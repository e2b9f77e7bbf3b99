// A library that depends on another, for a node's body and for an environment.
#include <shardwright/shardwright.h>

#include <algorithm>
#include <numeric>

#include "acme_math.h"

namespace sw = shardwright;
namespace te = shardwright::te;

namespace {

// Each row of softplus(x), scaled so that it sums to the setting "total".
te::Tensors share(const te::Tensors& inputs, const sw::Attrs& settings) {
  const te::Tensor weights = sw::library_body("acme_math", "Softplus")(inputs, {})[0];
  const te::Axis k = te::reduce_axis(weights.shape().at(1));
  const double total = std::get<double>(settings.at("total"));
  return {te::compute(weights.shape(), [&](const te::Axes& at) {
    return weights(at) * total / reduce_sum(weights(at[0], k), {k});
  })};
}

// The body reduces along a row, so the planner gives it whole rows.
void run(const sw::NativeCall& call) {
  const sw::ArrayView& y = call.outputs[0];
  call.handles->get<acme::Engine>("AcmeEngine")
      .softplus(call.inputs[0].as<float>(), y.as<float>(), y.size());
  for (float* row = y.as<float>(); row < y.as<float>() + y.size(); row += y.shape[1]) {
    const double scale =
        std::get<double>(call.settings.at("total")) / std::accumulate(row, row + y.shape[1], 0.0);
    std::for_each(row, row + y.shape[1],
                  [&](float& weight) { weight *= static_cast<float>(scale); });
  }
}

std::string only_float32(const sw::Site& site) {
  return site.inputs[0].dtype == sw::DType::kFloat32 ? "" : "it takes float32";
}

}  // namespace

extern "C" void shardwright_plugin() {
  const sw::Expansion native = {
      .name = "native", .environments = {"AcmeEngine"}, .check_op = only_float32, .run = run};
  sw::register_library({.name = "acme",
                        .needs = {"acme_math"},
                        .nodes = {{.name = "Share", .body = share, .expansions = {native}}}});
}
