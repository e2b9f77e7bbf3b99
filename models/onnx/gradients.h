// Where a file's source had another gradient than the file's operators have.
//
// ONNX describes only the forward pass, but PyTorch's record of each node shows more. What it shows
// for certain is restored: `detach`, and an embedding's `padding_idx`. What it only hints at is a
// doubt, which refuses training until `detached` or `differentiable` names the node. The text of
// the user's lines can raise a doubt, and never stops a gradient.
#pragma once

#include "models/onnx/weights.h"

namespace shardwright::internal::onnx {

// A node whose gradient is in doubt.
struct Suspect {
  Doubt doubt;
  Names results;  // The doubt stands only if one of these is a float,
  Names sources;  // and a gradient of one of these would reach a trainable parameter.
};

// Marks the nodes and the outputs of `file` at which a gradient stops.
std::vector<Suspect> restore_gradients(File& file, const shardwright::onnx::LoadOptions& options);

// The doubts that matter to training. `values` are the graph's tensors by the file's names.
std::vector<Doubt> standing_doubts(const std::vector<Suspect>& suspects, const Ir& ir,
                                   const std::map<std::string, Tensor>& values);

}  // namespace shardwright::internal::onnx
