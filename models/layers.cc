#include "models/layers.h"

#include "core/ops/ops.h"

namespace shardwright::models::layers {

Tensor Layers::parameter(const std::string& name, const Shape& shape,
                         const init::Initializer& init) const {
  return graph_.parameter(prefix_ + name, shape, init);
}

Tensor Layers::linear(const std::string& name, const Tensor& x, int64_t outputs, bool bias,
                      double stddev) const {
  const Tensor weight =
      parameter(name + ".weight", {x.shape().back(), outputs}, init::normal(stddev));
  const Tensor y = named(name, ops::matmul(x, weight));
  return bias ? named(name + "_bias", y + parameter(name + ".bias", {outputs}, init::zeros())) : y;
}

Tensor Layers::layer_norm(const std::string& name, const Tensor& x, double eps) const {
  const Tensor weight = parameter(name + ".weight", {x.shape().back()}, init::ones());
  const Tensor bias = parameter(name + ".bias", weight.shape(), init::zeros());
  return named(name, ops::layer_norm(x, weight, bias, eps));
}

Tensor Layers::rms_norm(const std::string& name, const Tensor& x, double eps) const {
  return named(
      name, ops::rms_norm(x, parameter(name + ".weight", {x.shape().back()}, init::ones()), eps));
}

Tensor named(const std::string& name, const Tensor& x) {
  x.primitive().set_prim_instance_name(name);
  return x;
}

}  // namespace shardwright::models::layers
