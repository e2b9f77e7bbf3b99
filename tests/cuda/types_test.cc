// Every element type on every way of running a call, and through the library calls of both devices.
#include <cmath>

#include "kernels/devices.h"
#include "runtime/exec/local_job.h"
#include "tests/arrays.h"
#include "tests/cuda/type_cases.h"

namespace shardwright::internal {
namespace {

void expect_results(Device& device) {
  const std::vector<TypeCase> cases = type_cases();
  std::vector<const Call*> calls;
  calls.reserve(cases.size());
  for (const TypeCase& each : cases) calls.push_back(&each.call);
  const std::vector<std::shared_ptr<Kernel>> kernels = device.prepare(calls);
  for (size_t c = 0; c < cases.size(); ++c) {
    Contents contents;
    EXPECT_NO_THROW(contents = run_kernel(device, *kernels[c], *calls[c], cases[c].start))
        << calls[c]->name;
    if (contents.empty()) continue;
    for (size_t k = 0; k < cases[c].results.size(); ++k) {
      const auto& [name, expected, tolerance] = cases[c].results[k];
      const Numbers actual = numbers_of(contents.at(calls[c]->outputs[k].buffer));
      ASSERT_EQ(actual.size(), expected.size());
      for (size_t i = 0; i < actual.size(); ++i) {
        const bool is_near = std::isfinite(expected[i]) &&
                             std::abs(actual[i] - expected[i]) <= tolerance * std::abs(expected[i]);
        if (is_near || actual[i] == expected[i] ||
            (std::isnan(actual[i]) && std::isnan(expected[i])))
          continue;
        ADD_FAILURE() << calls[c]->name << ", " << name << ": element " << i << " is " << actual[i]
                      << ", not " << expected[i];
        break;
      }
    }
  }
}

// Attention, a matmul and a look-up by int16 ids, all in `dtype`.
Arrays gradients_in(DType dtype, const PlanOptions& options, const DeviceFactory& factory) {
  using shardwright::testing::random_array;
  const Graph graph;
  const Tensor table = graph.parameter("table", random_array({11, 16}, 1, DType::kFloat32));
  const Tensor w = graph.parameter("w", random_array({16, 16}, 2, DType::kFloat32));
  const Tensor x = ops::embedding(graph.input("ids", {2, 6}, DType::kInt16), table.astype(dtype));
  const Tensor q = ops::matmul(x, (w * 0.25).astype(dtype)).reshape({2, 6, 2, 8});
  const Tensor y = ops::attention(q, q, x.reshape({2, 6, 2, 8}), true);
  EXPECT_EQ(y.dtype(), dtype);
  LocalJob job(plan(ops::square(y).mean(), options), factory);
  job.run({{"ids", shardwright::testing::random_ids({2, 6}, 11, 3)}});
  return job.read(PortKind::kGradient);
}

void expect_float16_gradients(DeviceKind device, const DeviceFactory& factory) {
  const Arrays expected =
      gradients_in(DType::kFloat64, {.optimizer = optim::SGD{}}, make_reference_device);
  const Arrays actual =
      gradients_in(DType::kFloat16, {.optimizer = optim::SGD{}, .device = device}, factory);
  for (const char* name : {"table", "w"}) {
    EXPECT_EQ(actual.at(name).dtype(), DType::kFloat32);
    EXPECT_LE(relative_error(actual.at(name), expected.at(name)), 4e-3) << name;
  }
}

// The first sample's second document starts past a whole tile of keys.
Arrays packed_gradients(const PlanOptions& options, const DeviceFactory& factory) {
  using shardwright::testing::random_array;
  const Graph graph;
  const Shape shape = {2, 256, 2, 16};
  const auto weights = [&](const char* name, int seed) {
    return graph.parameter(name, random_array(shape, seed, DType::kFloat32));
  };
  const Tensor y = ops::packed_attention(weights("q", 1), weights("k", 2), weights("v", 3),
                                         graph.input("starts", {2, 256}, DType::kInt32));
  Array starts(DType::kInt32, {2, 256});
  for (int64_t t = 0; t < 256; ++t) {
    starts.set(t, t < 131 ? 0 : 131);
    starts.set(256 + t, static_cast<double>(t - t % 7));
  }
  const Plan planned = plan(ops::square(y).sum(), options);
  EXPECT_THAT(planned.warnings(), ::testing::IsEmpty());
  LocalJob job(planned, factory);
  job.run({{"starts", starts}});
  return job.read(PortKind::kGradient);
}

class EveryType : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, EveryType,
                         ::testing::Values(Runner::kReference, Runner::kInterpreter,
                                           Runner::kEmulator, Runner::kGpu),
                         runner_name);

TEST_P(EveryType, AgreesWithArithmetic) { expect_results(*make_device(GetParam())); }
TEST(EveryTypeOnTheCpu, AgreesWithArithmetic) { expect_results(*make_cpu_device(2)); }

TEST_P(EveryType, PackedAttentionInBfloat16IsLikeItsFormula) {
  const Arrays expected = packed_gradients(
      {.optimizer = optim::SGD{}, .precision = Precision::kFp64, .fused_attention = false}, {});
  const Arrays actual = packed_gradients(
      {.optimizer = optim::SGD{}, .device = DeviceKind::kCuda, .precision = Precision::kBf16Mixed},
      [] { return make_device(GetParam()); });
  for (const char* name : {"q", "k", "v"})
    EXPECT_LE(relative_error(actual.at(name), expected.at(name)), 3e-2) << name;
}

TEST_P(EveryType, Float16Trains) {
  expect_float16_gradients(DeviceKind::kCuda, [] { return make_device(GetParam()); });
}
TEST(EveryTypeOnTheCpu, Float16Trains) { expect_float16_gradients(DeviceKind::kCpu, {}); }

}  // namespace
}  // namespace shardwright::internal
