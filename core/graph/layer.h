// A named part of a model, whose marks hold for all the primitives made inside it.
#pragma once

#include <memory>
#include <string>

namespace shardwright {

namespace internal {
struct LayerAccess;
struct LayerMarks;
}  // namespace internal

// A handle: copies share their marks, which are read when planning. Enter it with a Graph::Scope.
// A primitive's own marks beat its layer's, and an inner layer's beat an outer one's.
class Layer {
 public:
  Layer();

  Layer set_stage(int stage) const;
  // Activation checkpointing: the layer saves its inputs, and computes all else again in the
  // backward pass.
  Layer recompute(bool mode = true) const;

 private:
  friend struct internal::LayerAccess;

  std::shared_ptr<internal::LayerMarks> marks_;
};

}  // namespace shardwright
