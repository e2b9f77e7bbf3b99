// Sequences whose length is known at import, as lists of tensors. PyTorch's exporter writes chunk
// and split so, unless its optimizer runs.
#pragma once

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {

bool makes_sequence(const std::string& op);  // SplitToSequence and SequenceConstruct.
bool reads_sequence(const std::string& op);  // SequenceAt and ConcatFromSequence.

// Expands one of those four. `sequence` stands for a reader's first input, which is empty in
// `inputs`. A maker gives its sequence's elements, and a reader its one tensor.
Tensors expand_sequence_operator(const Graph& graph, const Operation& operation,
                                 const Tensors& sequence, const Tensors& inputs,
                                 Constants& constants, Location at);

}  // namespace shardwright::internal::onnx
