// PyTorch's TorchScript exporter writes x[i, j] as Gather(Flatten(x), j + i * size). There a
// negative j reads the row before, and nothing shows that each sample stays within its own rows.
// So the importer finds these nodes, and reads them as the indexing that they came from.
#pragma once

#include "core/op/op.h"
#include "models/onnx/file.h"

namespace shardwright::internal::onnx {

// The names of x and of an index for each of its first dimensions.
struct TorchIndexing {
  std::string table;
  std::vector<std::string> indices;
};

// The indexings, by the Gather node that gives each one's result.
std::map<const Operation*, TorchIndexing> find_torch_indexing(const Subgraph& graph);

// The inputs with which GatherND gives that node's result. `flat` is the Gather's own inputs.
Tensors inputs_of_gather_nd(const Tensor& table, Tensors indices, const Tensors& flat);

}  // namespace shardwright::internal::onnx
