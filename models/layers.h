// The layers that language models are made of. Each names its parameters and primitives after
// `name`, as in "blocks.0.mlp.up.weight" and "blocks.0.mlp.up".
#pragma once

#include <string>

#include "core/graph/graph.h"
#include "models/language_model.h"

namespace shardwright::models::layers {

class Layers {
 public:
  explicit Layers(Graph graph, std::string prefix = "")
      : graph_(std::move(graph)), prefix_(std::move(prefix)) {}

  // Calls `build` with the layers inside `name`, and returns its result.
  template <typename Build>
  Tensor within(const std::string& name, const Build& build) const {
    const Graph::Scope scope(graph_, name);
    return build(Layers(graph_, prefix_ + name + "."));
  }

  Tensor parameter(const std::string& name, const Shape& shape,
                   const init::Initializer& init) const;

  // The weight is [inputs, outputs].
  Tensor linear(const std::string& name, const Tensor& x, int64_t outputs, bool bias,
                double stddev) const;
  Tensor layer_norm(const std::string& name, const Tensor& x, double eps) const;
  Tensor rms_norm(const std::string& name, const Tensor& x, double eps) const;

 private:
  Graph graph_;
  std::string prefix_;
};

// 0 if the layer has none that is shorter than a sequence.
inline int64_t window_of(const Config& config, int64_t layer) {
  return layer < std::ssize(config.windows) && config.windows[layer] < config.seq
             ? config.windows[layer]
             : 0;
}

// Names the primitive that made `x`.
Tensor named(const std::string& name, const Tensor& x);

}  // namespace shardwright::models::layers
