// Each kind of call against the CPU's reference.
#include <numeric>

#include "core/error.h"
#include "kernels/cuda/source.h"
#include "kernels/devices.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/library_calls.h"

namespace shardwright::internal {
namespace {

class CompiledCall : public OnRunner {};
class LibraryCall : public OnRunner {};
class Memory : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, CompiledCall, testing::Values(Runner::kEmulator, Runner::kGpu),
                         runner_name);
INSTANTIATE_TEST_SUITE_P(, LibraryCall, testing::Values(Runner::kGpu), runner_name);
INSTANTIATE_TEST_SUITE_P(, Memory, testing::Values(Runner::kGpu), runner_name);

// The sums have the same order, so they have the same bits.
TEST_P(CompiledCall, ScatterAdd) {
  for (const Call& call : scatter_adds()) {
    expect_like_reference(GetParam(), call, random_contents(call), 0);
  }
}

TEST_P(CompiledCall, ScatterAddOfOneIdAndOfFarOnes) {
  const Call call = scatter_adds()[2];
  Contents contents = random_contents(call);
  // The low 32 bits of the far ids name a row of the table.
  const std::array<double, 4> ids = {9, 9, 0x1p32 + 9, 9 - 0x1p32};
  for (int64_t i = 0; i < contents[0].size(); ++i) contents[0].set(i, ids[i % ids.size()]);
  expect_like_reference(GetParam(), call, contents, 0);
}

TEST_P(CompiledCall, Copy) {
  for (const Call& call : copies()) {
    Contents contents = random_contents(call);
    contents[1] = Array(contents[1].dtype(), contents[1].shape());
    expect_like_reference(GetParam(), call, contents, 0);
  }
}

TEST(ScatterAddOnCuda, RefusesATableThatItsKeysCannotNumber) {
  Call call = scatter_adds()[0];
  call.outputs[0].shape[0] = int64_t{1} << 31;
  EXPECT_THROW(cuda_source(call), ValueError);
}

// TF32 would miss the bound for float32 by a factor of a hundred.
TEST_P(LibraryCall, MatMul) {
  const std::map<DType, double> tolerances = {
      {DType::kBFloat16, 1e-2}, {DType::kFloat32, 5e-6}, {DType::kFloat64, 1e-13}};
  for (const Call& call : matmuls()) {
    expect_like_reference(GetParam(), call, random_contents(call),
                          tolerances.at(call.outputs[0].dtype));
  }
}

TEST_P(LibraryCall, Attention) {
  const std::vector<Call> calls = attentions();
  for (size_t i = 0; i < calls.size(); i += 2) {
    const Contents start = random_contents(calls[i + 1]);
    expect_like_reference(GetParam(), calls[i], start, 2e-2);
    expect_like_reference(GetParam(), calls[i + 1], run_call(Runner::kReference, calls[i], start),
                          3e-2);
  }
}

TEST_P(Memory, CopiesLargerThanTheStagingArriveWhole) {
  const std::unique_ptr<Device> device = make_device(GetParam());
  std::vector<int32_t> values(10'000'001);
  std::iota(values.begin(), values.end(), 0);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  const std::unique_ptr<Buffer> buffer = device->allocate(std::ssize(bytes));
  device->upload(buffer->data(), bytes.first(100));
  device->upload(buffer->data() + 100, bytes.subspan(100));
  std::vector<int32_t> back(values.size());
  device->download(std::as_writable_bytes(std::span(back)), buffer->data());
  EXPECT_TRUE(back == values);
}

TEST_P(Memory, RunningOutSaysHowMuchIsFree) {
  EXPECT_THAT([] { make_device(GetParam())->allocate(int64_t{1} << 50); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("MiB are free")));
}

TEST(CudaDevice, ThatIsNotThereIsAnErrorThatSaysWhy) {
  EXPECT_THAT([] { make_cuda_device(cuda_device_count()); },
              testing::ThrowsMessage<Error>(
                  testing::ContainsRegex("NVIDIA driver|this process sees|no CUDA back end")));
}

}  // namespace
}  // namespace shardwright::internal
