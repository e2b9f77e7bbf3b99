#include "parallel/layout/node_sharding.h"

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

TensorLayout layout_of(const Rule::Dims& dims, const NodeSharding& sharding) {
  TensorLayout layout;
  layout.dims.reserve(dims.size());
  for (const std::vector<int>& indices : dims) {
    DimLayout dim;
    for (int index : indices) dim.insert(dim.end(), sharding[index].begin(), sharding[index].end());
    layout.dims.push_back(indices.size() == 1 ? std::move(dim) : canonical(dim));
  }
  return layout;
}

}  // namespace

NodeSharding unsharded(const Rule& rule) {
  NodeSharding sharding;
  sharding.reserve(rule.indices.size());
  for (const Rule::Index& index : rule.indices) sharding.push_back({Factor{index.extent, {}}});
  return sharding;
}

AxisList axes_of(const NodeSharding& sharding) {
  return sharded_axes(TensorLayout{.dims = sharding});
}

TensorLayout input_layout(const Rule& rule, const NodeSharding& sharding, size_t slot) {
  return layout_of(rule.inputs[slot], sharding);
}

TensorLayout output_layout(const Rule& rule, const NodeSharding& sharding, size_t slot) {
  TensorLayout layout = layout_of(rule.outputs[slot], sharding);
  std::vector<bool> in_output(sharding.size());
  for (const std::vector<int>& indices : rule.outputs[slot]) {
    for (int index : indices) in_output[index] = true;
  }
  for (size_t index = 0; index < sharding.size(); ++index) {
    if (!in_output[index])
      layout.partial = joined(std::move(layout.partial), sharded_axes(sharding[index]));
  }
  layout.partial = as_set(std::move(layout.partial));
  if (!layout.partial.empty()) layout.combiner = rule.combiner;
  return layout;
}

bool is_generated(const Node& node) {
  return node.body && !node.op->is(kBilinear) && !node.op->is(kLookup);
}

bool is_free(const Ir& ir, const Node& node) {
  return node.op->is(kFree) || (node.op->is(kCasts) && is_half(ir.type(node.inputs[0]).dtype) &&
                                ir.type(node.outputs[0]).dtype == DType::kFloat32);
}

}  // namespace shardwright::internal
