// Each kind of call against the CPU's reference.
#include <numeric>

#include "core/base/error.h"
#include "kernels/devices.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/library_calls.h"

namespace shardwright::internal {
namespace {

using enum DType;

class CompiledCall : public OnRunner {};
class LibraryCall : public OnRunner {};
class Memory : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, CompiledCall, ::testing::Values(Runner::kEmulator, Runner::kGpu),
                         runner_name);
INSTANTIATE_TEST_SUITE_P(, LibraryCall, ::testing::Values(Runner::kGpu), runner_name);
INSTANTIATE_TEST_SUITE_P(, Memory, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(CompiledCall, Copy) {
  for (const Call& call : copies()) {
    Contents contents = random_contents(call);
    contents[1] = Array(contents[1].dtype(), contents[1].shape());
    expect_like_reference(GetParam(), call, contents, 0);
  }
}

void expect_right_matmuls(Runner runner, DType from, DType to) {
  for (const Call& call : matmuls(from, to)) expect_right(runner, call);
}

TEST_P(LibraryCall, MatMulInFloat32) { expect_right_matmuls(GetParam(), kFloat32, kFloat32); }
TEST_P(LibraryCall, MatMulInFloat64) { expect_right_matmuls(GetParam(), kFloat64, kFloat64); }
TEST_P(LibraryCall, MatMulInBfloat16) { expect_right_matmuls(GetParam(), kBFloat16, kBFloat16); }
TEST_P(LibraryCall, MatMulInFloat16) { expect_right_matmuls(GetParam(), kFloat16, kFloat16); }
TEST_P(LibraryCall, MatMulFromBfloat16ToFloat32) {
  expect_right_matmuls(GetParam(), kBFloat16, kFloat32);
}

TEST_P(LibraryCall, CausalAttention) {
  expect_right(GetParam(), attention({.query = {2, 256, 4, 64}, .kv_heads = 4}));
}

TEST_P(LibraryCall, GroupedAttention) {
  expect_right(GetParam(), attention({.query = {2, 128, 8, 32}, .kv_heads = 2}));
}

TEST_P(LibraryCall, AttentionWithNoMask) {
  expect_right(GetParam(), attention({.query = {1, 100, 4, 128}, .causal = false}));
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
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("MiB are free")));
}

TEST(CudaDevice, ThatIsNotThereIsAnErrorThatSaysWhy) {
  EXPECT_THAT([] { make_cuda_device(cuda_device_count()); },
              ::testing::ThrowsMessage<Error>(
                  testing::ContainsRegex("NVIDIA driver|this process sees|no CUDA back end")));
}

}  // namespace
}  // namespace shardwright::internal
