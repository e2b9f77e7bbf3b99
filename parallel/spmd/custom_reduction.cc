// A sharded reduction whose combining function no collective has.
#include <algorithm>

#include "core/expr/body.h"
#include "core/op/op.h"
#include "parallel/spmd/spmd_builder.h"

namespace shardwright::internal {
namespace {

// The same body, whose results have a first dimension of size 1.
std::shared_ptr<const Compute> with_part_dimension(Compute body) {
  body.terms.emplace_back();
  for (Store& store : body.stores)
    store.at.insert(store.at.begin(), static_cast<int>(body.terms.size()) - 1);
  return std::make_shared<const Compute>(std::move(body));
}

// Folds the first dimension of `parts`, as `reduction` folded its own indices.
std::shared_ptr<const Compute> combining(Term reduction, const Types& parts) {
  const Attrs none;
  Body body(parts, none, 0);
  const Exprs at = body.indices(parts[0].shape);
  reduction.integer = 1;
  for (int part = 0; part < std::ssize(parts); ++part)
    reduction.args[part] = body.load(part, at).id;
  for (size_t part = 0; part < parts.size(); ++part)
    body.store({at.begin() + 1, at.end()}, body.add(sibling_of(reduction, part)),
               parts[part].dtype);
  return std::make_shared<const Compute>(body.compute());
}

}  // namespace

std::vector<int> SpmdBuilder::add_custom(Node node, NodeSharding sharding,
                                         const std::vector<DType>& dtypes,
                                         const TensorLayout& layout) {
  AxisList axes = layout.partial;
  std::stable_partition(axes.begin(), axes.end(),
                        [](const Axis& axis) { return axis.is_micro_batch(); });
  TensorLayout apart{.dims = layout.dims};
  apart.dims.insert(apart.dims.begin(), {Factor{block_count(axes), axes}});
  TensorLayout together = apart;
  together.dims[0][0].axes.clear();

  Types types;
  for (const DType dtype : dtypes) types.push_back({dtype, global_shape(together)});
  const Term reduction = *std::ranges::find(node.body->terms, Code::kReduce, &Term::code);
  Node total{.op = node.op, .body = combining(reduction, types), .origin = node.origin};
  node.body = with_part_dimension(*node.body);
  for (const int part :
       add(std::move(node), std::move(sharding), dtypes, std::vector(dtypes.size(), apart))) {
    total.inputs.push_back(convert(part, together, total.origin));
  }
  return add(std::move(total), together.dims, dtypes,
             std::vector(dtypes.size(), TensorLayout{.dims = layout.dims}));
}

}  // namespace shardwright::internal
