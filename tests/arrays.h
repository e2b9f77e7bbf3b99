// Arrays and runs for tests that plan a graph.
#pragma once

#include <gmock/gmock.h>

#include <random>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/devices.h"
#include "parallel/planned.h"
#include "runtime/verify/compare.h"

namespace shardwright::testing {

// Uniform in [-1, 1).
inline Array random_array(const Shape& shape, uint64_t seed, DType dtype = DType::kFloat64) {
  std::mt19937_64 engine(seed);
  Array array(dtype, shape);
  for (int64_t i = 0; i < array.size(); ++i)
    array.set(i, static_cast<double>(engine() >> 11) * 0x1p-52 - 1);
  return array;
}

// From 0 to count - 1.
inline Array random_ids(const Shape& shape, int64_t count, uint64_t seed) {
  std::mt19937_64 engine(seed);
  Array array(DType::kInt32, shape);
  for (int64_t i = 0; i < array.size(); ++i) array.set(i, static_cast<double>(engine() % count));
  return array;
}

// first, first + 1, ...
inline Array counting(const Shape& shape, double first = 0, DType dtype = DType::kFloat64) {
  Array array(dtype, shape);
  for (int64_t i = 0; i < array.size(); ++i) array.set(i, first + static_cast<double>(i));
  return array;
}

inline Array filled(const Shape& shape, double value) {
  return {DType::kFloat64, shape, std::vector<double>(element_count(shape), value)};
}

// A plan's first step, run on the reference kernels.
struct FirstStep {
  FirstStep(const Plan& plan, const Arrays& feeds) : job(plan, internal::make_reference_device) {
    stats = job.run(feeds);
    outputs = job.read(internal::PortKind::kOutput);
    gradients = job.read(internal::PortKind::kGradient);
  }

  const Array& output(size_t index = 0) const { return outputs.at(internal::output_name(index)); }
  double loss() const { return output().get(0); }
  double grad_norm() const { return outputs.find(internal::kGradNormOutput)->second.get(0); }

  internal::LocalJob job;
  std::vector<internal::StepStats> stats;
  Arrays outputs;
  Arrays gradients;
};

// The loss, every gradient, the gradient norm and the weights, over three steps.
inline ::testing::AssertionResult matches_one_device(const Plan& plan, const Arrays& feeds) {
  const Verification result =
      internal::compare_with_one_device(plan, feeds, 3, internal::make_reference_device);
  if (result.ok) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << result.worst << " is off by " << result.error << "\n"
                                       << plan;
}

// Matches a function that throws `E` with every one of `parts` in its message.
template <typename E, typename... Parts>
auto refuses(const Parts&... parts) {
  return ::testing::ThrowsMessage<E>(
      ::testing::AllOf(::testing::_, ::testing::HasSubstr(parts)...));
}

}  // namespace shardwright::testing
