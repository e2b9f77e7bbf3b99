#include "core/graph/layer.h"

#include <fmt/format.h>

#include "core/graph/marks.h"

namespace shardwright {

Layer::Layer() : marks_(std::make_shared<internal::LayerMarks>()) {}

Layer Layer::set_stage(int stage) const {
  if (stage < 0) {
    throw ValueError(fmt::format("a layer's stage counts from 0, so {} is not one", stage));
  }
  marks_->stage = stage;
  return *this;
}

Layer Layer::recompute(bool mode) const {
  marks_->recompute = mode;
  return *this;
}

}  // namespace shardwright
