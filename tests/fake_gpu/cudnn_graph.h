// Executes one of cuDNN's operation graphs on the CPU, by the formulas of cuDNN's API reference.
#pragma once

#include <map>
#include <vector>

#include "tests/fake_gpu/cudnn_tensor.h"

namespace fake_gpu::cudnn {

struct Operation {
  const Descriptor* descriptor;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  // The tensors that give a dimension a length for each entry of the batch.
  std::map<Attribute, Tensor> lengths;
};

// All that an operation reads or writes, with the offsets of those that are ragged.
std::vector<Tensor> tensors_of(const Operation& operation);

// The operations of a finalized graph, each after those that it reads from. They point into it.
std::vector<Operation> operations_of(const Descriptor& graph);

bool is_convolution(const Operation& operation);

// Where the tensors that are not virtual lie, by uid, in memory that this thread can use.
using Memory = std::map<int64_t, std::byte*>;

// For graphs of matmuls, pointwise operations, reductions, reshapes and fused attention.
void interpret(const std::vector<Operation>& operations, const Memory& memory);

// For a convolution or one of its gradients. Tensor cores round float32 operands to TF32.
void convolve(const Operation& operation, const Memory& memory, bool on_tensor_cores);

}  // namespace fake_gpu::cudnn
