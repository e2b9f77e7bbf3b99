// The CUDA device's own duties: tuning, CUDA graphs, its clock, cuSOLVER, and its errors.
#include <numeric>

#include "core/base/error.h"
#include "kernels/cuda/source.h"
#include "runtime/exec/local_job.h"
#include "tests/arrays.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/library_calls.h"
#include "tests/cuda/refusals.h"
#include "tests/files.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal {
namespace {

using enum DType;
using shardwright::testing::refuses;

class CudaDeviceTest : public OnRunner {
 protected:
  void SetUp() override {
    OnRunner::SetUp();
    if (!IsSkipped()) device = make_device(GetParam());
  }

  std::shared_ptr<Kernel> prepare(const Call& call) {
    return device->prepare(std::vector{&call})[0];
  }

  std::unique_ptr<Device> device;
};

// Tunes a kernel on the operands of its launch, and then puts back what tuning overwrote.
class TunedFirst final : public Kernel {
 public:
  TunedFirst(Device& device, const Call& call, const Contents& start)
      : device_(device),
        call_(call),
        start_(start),
        kernel_(device.prepare(std::vector{&call})[0]) {}

  void launch(const Operands& operands) override {
    kernel_->tune(operands);
    device_.upload(operands.outputs[0], start_.at(call_.outputs[0].buffer).bytes());
    kernel_->launch(operands);
  }

 private:
  Device& device_;
  const Call& call_;
  const Contents& start_;
  std::shared_ptr<Kernel> kernel_;
};

class Tuning : public OnRunner {
 protected:
  // Tunes and runs the call on a new device, and returns how many variants were timed.
  static int timings_of(const Call& call, const Contents& start, const Array& expected) {
    const std::unique_ptr<Device> device = make_device(GetParam());
    int timings = 0;
    device->before_timing([&] { ++timings; });
    TunedFirst kernel(*device, call, start);
    const Contents result = run_kernel(*device, kernel, call, start);
    EXPECT_LE(relative_error(result.at(call.outputs[0].buffer), expected), 5e-6);
    return timings;
  }

  static int timings_of(const Call& call) {
    const Contents start = random_contents(call);
    return timings_of(call, start,
                      run_call(Runner::kReference, call, start).at(call.outputs[0].buffer));
  }

 private:
  ScratchFolder cache_;
  ScopedVariable empty_cache_{"SHARDWRIGHT_CACHE", cache_.path()};
};
INSTANTIATE_TEST_SUITE_P(, Tuning, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(Tuning, MatMulAlgorithmsAreTimedOnceAndNeverIfDeterministic) {
  Call call = matmul(kFloat32, kFloat32, {1, 128, 192, 256}, kWithBias | kAccumulating);
  EXPECT_GE(timings_of(call), 2);
  EXPECT_EQ(timings_of(call), 0);
  call.attrs["deterministic"] = true;
  EXPECT_EQ(timings_of(call), 0);
}

TEST_P(Tuning, AMatMulWithoutItsEpilogueIsTimedToo) {
  const Refusals refusals("epilogue");
  EXPECT_GE(timings_of(matmul(kFloat32, kFloat32, {1, 128, 192, 256}, kWithBias)), 2);
}

// Long rows less their sums. Some of its variants limit the blocks that a core runs at once.
TEST_P(Tuning, EveryVariantOfALargeKernelIsTimed) {
  const Shape shape = {200, 21000};
  Call call = codegen::make_call({{kFloat64, shape}}, [&](Body& b) {
    const Exprs at = b.indices(shape);
    const Expr x = b.load(0, at);
    b.store(at, x - b.reduce(Combiner::kSum, x, {at[1]}), kFloat64);
  });
  call.workspace_bytes = generated_workspace_bytes(call, DeviceKind::kCuda);
  const std::vector<CudaSource> variants = cuda_variants(call);
  EXPECT_GT(variants.back().launches[0].blocks_per_core, 0);
  const Contents start = random_contents(call);
  std::vector<double> expected = start.at(0).values();
  for (auto row = expected.begin(); row != expected.end(); row += shape[1]) {
    const double sum = std::accumulate(row, row + shape[1], 0.0);
    std::for_each(row, row + shape[1], [&](double& value) { value -= sum; });
  }
  EXPECT_EQ(timings_of(call, start, {kFloat64, {std::ssize(expected)}, expected}), variants.size());
}

// A counter in device memory, and a kernel that adds to it through the device's scratch memory.
class Graphs : public CudaDeviceTest {
 protected:
  void SetUp() override {
    CudaDeviceTest::SetUp();
    if (IsSkipped()) return;
    kernel_ = prepare(call_);
    memory_ = device->allocate(3 * kBufferAlignment);
    std::vector<float> words(3 * kBufferAlignment / sizeof(float));
    words[kBufferAlignment / sizeof(float)] = 1;
    device->upload(memory_->data(), std::as_bytes(std::span(words)));
  }

  void add_one() {
    kernel_->launch({.inputs = {memory_->data(), memory_->data() + kBufferAlignment},
                     .outputs = {memory_->data() + 2 * kBufferAlignment}});
  }

  float count() {
    float value = 0;
    device->download(std::as_writable_bytes(std::span(&value, 1)),
                     memory_->data() + 2 * kBufferAlignment);
    return value;
  }

 private:
  Call call_ = scatter_add(kInt32, kFloat32, {1, 1, 1}, true, false);
  std::shared_ptr<Kernel> kernel_;
  std::unique_ptr<Buffer> memory_;
};
INSTANTIATE_TEST_SUITE_P(, Graphs, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(Graphs, RunAtEachLaunchAndOutliveAMoveOfTheScratchMemory) {
  const std::shared_ptr<Kernel> graph = device->record([&] {
    add_one();
    add_one();
  });
  EXPECT_EQ(count(), 0);
  graph->launch({});
  prepare(matmul(kFloat32, kFloat32, {1, 8, 8, 8}, 0));
  graph->launch({});
  EXPECT_EQ(count(), 4);
}

TEST_P(Graphs, ACaptureThatThrowsLeavesTheStreamUsable) {
  const auto fail = [&] {
    add_one();
    throw Error("half way");
  };
  EXPECT_THAT([&] { device->record(fail); }, refuses<Error>("half way"));
  add_one();
  EXPECT_EQ(count(), 1);
}

TEST_P(Graphs, AWaitInsideACaptureIsAnError) {
  EXPECT_THAT([&] { device->record([&] { device->synchronize(); }); },
              refuses<Error>("could not finish its work"));
  add_one();
  EXPECT_EQ(count(), 1);
}

TEST_P(Graphs, CanBeTurnedOff) {
  const ScopedVariable off("SHARDWRIGHT_CUDA_GRAPHS", "0");
  EXPECT_EQ(device->record([&] { add_one(); }), nullptr);
}

class Queue : public Graphs {};
INSTANTIATE_TEST_SUITE_P(, Queue, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(Queue, TheClockGivesAnIntervalBetweenEachTwoMarks) {
  for (const int marks : {3, 2}) {
    for (int mark = 0; mark < marks; ++mark) {
      add_one();
      device->mark_time();
    }
    EXPECT_THAT(device->take_intervals(),
                ::testing::AllOf(::testing::SizeIs(marks - 1), ::testing::Each(::testing::Gt(0))));
  }
}

TEST_P(Queue, AWatchIsAskedWhileItWaitsAndMayEndTheWait) {
  int asked = 0;
  device->watch([&] { ++asked; });
  add_one();
  EXPECT_EQ(count(), 1);
  EXPECT_GT(asked, 0);
  device->watch([] { throw Error("a peer died"); });
  EXPECT_THAT([&] { device->download({}, nullptr); }, refuses<Error>("a peer died"));
}

TEST_P(Queue, FillRepeatsAPatternAndStopsAtTheEnd) {
  const std::string pattern = "abc";
  std::string text(20, '.');
  const std::unique_ptr<Buffer> buffer = device->allocate(std::ssize(text));
  device->upload(buffer->data(), std::as_bytes(std::span(text)));
  device->fill(buffer->data(), 17, std::as_bytes(std::span(pattern)));
  device->download(std::as_writable_bytes(std::span(text)), buffer->data());
  EXPECT_EQ(text, "abcabcabcabcabcab...");
}

TEST_P(Queue, HasAStreamForOtherLibraries) {
  EXPECT_EQ(device->kind(), DeviceKind::kCuda);
  EXPECT_NE(device->native_stream().handle, nullptr);
}

TEST_P(Queue, ACallThatItCannotPrepareIsNamed) {
  EXPECT_THAT([&] { prepare({.kind = CallKind::kTransfer, .name = "all_reduce"}); },
              refuses<Error>("cannot prepare", "all_reduce", "no kernel for a transfer call"));
}

// Only a refusal falls back. A fault in the call must not be hidden by a slower kernel.
class InvalidCall : public OnFakeGpu {};
INSTANTIATE_TEST_SUITE_P(, InvalidCall, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(InvalidCall, IsAnErrorAndDoesNotFallBack) {
  Call call = matmul(kFloat32, kFloat32, {1, 8, 8, 8}, 0);
  call.inputs[1].shape[1] = 7;
  EXPECT_THAT([&] { make_device(GetParam())->prepare(std::vector<const Call*>{&call}); },
              refuses<Error>("cannot prepare matmul", "cuBLASLt failed"));
}

class Cusolver : public OnRunner {
 protected:
  static Array evaluate(const Tensor& y, const Arrays& feeds) {
    LocalJob job(plan(y, {.device = DeviceKind::kCuda}), [] { return make_device(GetParam()); });
    // The later steps are replayed, with the factorisations outside the graphs.
    for (int step = 0; step < 3; ++step) job.run(feeds);
    return job.read(PortKind::kOutput).begin()->second;
  }
};
INSTANTIATE_TEST_SUITE_P(, Cusolver, ::testing::Values(Runner::kGpu), runner_name);

// The first matrix needs a pivot. The right sides are the matrices times the solutions.
TEST_P(Cusolver, SolvesAndFactorises) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    const Graph graph;
    const Tensor a = graph.input("a", {2, 2, 2}, dtype);
    const Array solved = evaluate(linalg::solve(a, graph.input("b", {2, 2, 1}, dtype)),
                                  {{"a", Array(dtype, {2, 2, 2}, {0, 2, 4, 1, 3, 1, -1, 2})},
                                   {"b", Array(dtype, {2, 2, 1}, {4, 6, 5, -11})}});
    EXPECT_LE(relative_error(solved, Array(dtype, {2, 2, 1}, {1, 2, 3, -4})), 1e-6);
    const Array factor =
        evaluate(linalg::cholesky(a), {{"a", Array(dtype, {2, 2, 2}, {4, 2, 2, 10, 1, 3, 3, 25})}});
    EXPECT_LE(relative_error(factor, Array(dtype, {2, 2, 2}, {2, 0, 1, 3, 1, 0, 3, 4})), 1e-6);
  }
}

TEST_P(Cusolver, NamesTheMatrixThatIsSingularOrIndefinite) {
  const Tensor a = Graph().input("a", {2, 2, 2});
  const Arrays feeds = {{"a", Array(kFloat32, {2, 2, 2}, {2, 0, 0, 2, 1, 2, 2, 4})}};
  EXPECT_THAT([&] { evaluate(linalg::inv(a), feeds); },
              refuses<Error>("matrix 1", "is singular: pivot 2"));
  EXPECT_THAT([&] { evaluate(linalg::cholesky(a), feeds); },
              refuses<Error>("matrix 1", "is not positive definite"));
}

}  // namespace
}  // namespace shardwright::internal
