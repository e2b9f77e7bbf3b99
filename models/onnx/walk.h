// Goes through a file's graphs and functions, and expands each node.
#pragma once

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {

// Throws one ValueError that lists every operator which is not supported, with its nodes.
void check_operators(const File& file);

// The graph's outputs. `values` has its inputs and its initialisers, and gains what its nodes give.
Tensors expand_file(const File& file, const Graph& graph, std::map<std::string, Tensor>& values,
                    Constants& constants, Location at);

}  // namespace shardwright::internal::onnx
