// Runs a small graph twice: by each node's definition, and through its call list.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/device/device.h"
#include "core/op/op.h"
#include "kernels/program.h"

namespace shardwright::internal {

// Whole buffers or values, by number.
using Contents = std::map<int, Array>;

// Floats in [-1, 1], or integers in [-2, 9].
Array random_array(const TensorType& type, uint64_t seed);

// The graph behind some tensors as one rank has it, with random inputs.
class LocalGraph {
 public:
  // Every position is `shift` beyond its index, by way of a launch argument.
  explicit LocalGraph(const Tensors& outputs, int64_t shift = 0);

  CallList fuse(const Target& target = {}) const { return expand_and_fuse(ir_, outputs_, target); }

  // The outputs and then the inputs, which a node may have overwritten. A transfer hands its input
  // on, and attention, which has no body, goes by its composition.
  std::vector<Array> by_definition() const;
  std::vector<Array> run(const CallList& list, Device& device) const;
  // Likewise, with generated calls as they would be scheduled on a GPU.
  std::vector<Array> interpret_for_cuda(const CallList& list) const;

 private:
  template <typename Launch>
  std::vector<Array> run_with(const CallList& list, const Launch& launch) const;
  std::vector<Array> results_in(const Contents& contents) const;

  Ir ir_;
  std::vector<int> outputs_;
  Contents inputs_;
  int64_t shift_;
};

// Pointers into `contents`, after a check that each view lies within its buffer.
Operands operands_in(Contents& contents, const Call& call, std::vector<std::byte>& workspace);

// A kMatMul by three loops, after a check of its strides against the contract.
void multiply_by_loops(const Call& call, Contents& contents);

// Each difference is at most `tolerance` times the larger of 1 and the array's largest magnitude.
void expect_close(const std::vector<Array>& actual, const std::vector<Array>& expected,
                  double tolerance);

// "matmul generated".
std::string kinds_of(const CallList& list);
std::string describe(const CallList& list);

}  // namespace shardwright::internal
