// What the comparisons with PyTorch's stored results share.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "core/base/array.h"
#include "runtime/exec/local_job.h"

namespace shardwright::internal {

// The tensors of data/<name>.safetensors, which make_results.py writes.
Arrays stored_results(const std::string& name);

// Float64 values in [-1, 1), as `pattern` in pattern.py gives them.
Array pattern(const std::string& name, const Shape& shape);

// Among the finite elements.
double largest_magnitude(const Array& array);

// Whether the shapes are equal, and no element is off by more than `limit`.
::testing::AssertionResult is_near(const Array& actual, const Array& expected, double limit);

// One way to run a graph on one device.
struct Backend {
  DType dtype = DType::kFloat64;
  bool compiled = true;
  bool fused_attention = true;

  // "compiled_float32_unfused"
  std::string name() const;
  // Trains on `outputs[0]`.
  LocalJob job(const std::vector<Tensor>& outputs, PlanOptions options) const;
};

}  // namespace shardwright::internal
