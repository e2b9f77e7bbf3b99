// Tensor expressions as a graph's nodes hold them, and as nodes.
#pragma once

#include "core/expr/te/nodes.h"
#include "core/op/op.h"
#include "proto/terms.pb.h"

namespace shardwright::internal::te {

// Stores `outputs`, computed from the placeholders `given`. Reading any other is a ValueError.
proto::Formula store_formula(const Tensors& given, const Tensors& outputs);
// The inverse of `store_formula`. With `wide`, every float that it computes is a float64.
Tensors load_formula(const proto::Formula& stored, Tensors given, bool wide = false);

Tensors placeholders(const Types& types);

// The graph's tensor for each of `outputs`: a "Stage" node for each operation behind them, but for
// those that `known` has.
internal::Tensors add_stages(const Tensors& outputs,
                             std::map<TensorKey, shardwright::Tensor> known);

// The operation of a "Stage" node on these inputs.
Tensors load_stage(const Attrs& attrs, const Tensors& inputs);
// Writes a "Stage" node's operation as a body, whose indices can be sharded wherever they are plain
// subscripts.
void write_stage(Body& body);

}  // namespace shardwright::internal::te
