// The ATen calls that a file's nodes came from, as PyTorch's exporter recorded them with
// `dynamo=True`. A node's record reads like this:
//
//   %mul : [num_users=1] = call_function[target=torch.ops.aten.mul.Tensor](args = (%x, %detach),
//   ...
#pragma once

#include "models/onnx/file.h"

namespace shardwright::internal::onnx {

struct TorchCall {
  std::string name;                    // Of its result, as "mul_1".
  std::string op;                      // As "mul".
  std::vector<std::string> tensors;    // The names of those that it took, in order.
  std::vector<std::string> arguments;  // As they are written. A list counts as its elements.
  std::vector<Operation*> nodes;

  // The rest is from its stack trace.
  std::string location;  // As "model.py:12", or nothing if no line of the user's is known.
  std::string line;      // The text of the innermost line.
  // It was in a block under no_grad, autocast or reentrant checkpointing. All three look alike.
  bool is_in_block = false;
  // It may have been in the `forward` of an autograd.Function.
  bool may_be_in_function = false;
};

// In the order of their first nodes.
std::vector<TorchCall> torch_calls(Subgraph& graph);

// Whether the exporter gave that name to a result of `detach`, as it does "detach_2".
bool is_detach_name(std::string_view name);

}  // namespace shardwright::internal::onnx
