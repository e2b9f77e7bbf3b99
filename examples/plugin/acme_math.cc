// A library with an environment, and a node that has a native expansion.
#include "acme_math.h"

#include <shardwright/shardwright.h>

namespace sw = shardwright;
namespace te = shardwright::te;

namespace {

// The definition, from which the node's type, sharding rule and gradient follow.
te::Tensors softplus(const te::Tensors& inputs, const sw::Attrs& /*settings*/) {
  const te::Tensor& x = inputs.at(0);
  return {te::compute(
      x.shape(), [&](const te::Axes& at) { return maximum(x(at), 0) + log1p(exp(-abs(x(at)))); })};
}

std::string only_float32(const sw::Site& site) {
  return site.inputs[0].dtype == sw::DType::kFloat32 ? "" : "it takes float32";
}

// It sees one rank's share.
void run(const sw::NativeCall& call) {
  call.handles->get<acme::Engine>("AcmeEngine")
      .softplus(call.inputs[0].as<float>(), call.outputs[0].as<float>(), call.inputs[0].size());
}

}  // namespace

extern "C" void shardwright_plugin() {
  const sw::Environment engine = {.name = "AcmeEngine", .set_up = [](const sw::Handles&) {
                                    return std::make_shared<acme::Engine>();
                                  }};
  const sw::Expansion native = {
      .name = "native", .environments = {"AcmeEngine"}, .check_op = only_float32, .run = run};
  sw::register_library({.name = "acme_math",
                        .environments = {engine},
                        .nodes = {{.name = "Softplus", .body = softplus, .expansions = {native}}}});
}
