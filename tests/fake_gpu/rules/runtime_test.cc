// The stand-in for the CUDA runtime is as strict as it says.
#include <thread>

#include "tests/fake_gpu/rules/fixture.h"

namespace fake_gpu {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

class FakeRuntime : public OnFakeGpu {
 protected:
  static cudaEvent_t record(cudaStream_t on, unsigned flags = cudaEventDefault) {
    cudaEvent_t event = nullptr;
    EXPECT_EQ(cudaEventCreateWithFlags(&event, flags), cudaSuccess);
    EXPECT_EQ(cudaEventRecord(event, on), cudaSuccess);
    return event;
  }
};

TEST_F(FakeRuntime, MemoryStartsAsJunkAndIsFinite) {
  EXPECT_THAT(download(allocate(3'000'000) + 2'999'990, 10, stream), Each(IsNan()));
  size_t free = 0;
  size_t total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  void* rest = nullptr;
  void* more = nullptr;
  ASSERT_EQ(cudaMalloc(&rest, free), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&more, 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  ASSERT_EQ(cudaFree(rest), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&more, 1), cudaSuccess);
}

TEST_F(FakeRuntime, TheHostCannotTouchDeviceMemory) {
  const volatile float* memory = upload({1}, stream);
  EXPECT_UNDEFINED(std::printf("%f", *memory), "the host touched device memory");
}

TEST_F(FakeRuntime, ACopyIsCheckedAgainstItsAllocationAndItsKind) {
  Floats host(5);
  float* memory = allocate(4);
  EXPECT_EQ(copy(memory, host.data(), 5, stream), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpyAsync(memory, host.data(), 4, cudaMemcpyDeviceToHost, stream),
            cudaErrorInvalidValue);
}

TEST_F(FakeRuntime, ACopyReadsItsSourceWhenItRuns) {
  float* memory = allocate(1);
  float source = 1;
  ASSERT_EQ(copy(memory, &source, 1, stream), cudaSuccess);
  source = 2;
  EXPECT_THAT(download(memory, 1, stream), ElementsAre(2));
}

TEST_F(FakeRuntime, OnlyAnEventOrdersTwoStreams) {
  cudaStream_t other = make_stream();
  float* memory = upload({1}, stream);
  const float two = 2;
  ASSERT_EQ(copy(memory, &two, 1, other), cudaSuccess);
  cudaEvent_t copied = record(other);
  EXPECT_THAT(download(memory, 1, stream), ElementsAre(1));
  EXPECT_EQ(cudaEventQuery(copied), cudaErrorNotReady);
  ASSERT_EQ(cudaStreamWaitEvent(stream, copied, 0), cudaSuccess);
  EXPECT_THAT(download(memory, 1, stream), ElementsAre(2));
}

TEST_F(FakeRuntime, WorkThatNobodyWaitsForRunsInTheEnd) {
  ASSERT_EQ(cudaMemsetAsync(allocate(1), 0, 4, stream), cudaSuccess);
  cudaEvent_t done = record(stream);
  for (int tries = 0; tries < 6000 && cudaEventQuery(done) != cudaSuccess; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_EQ(cudaEventQuery(done), cudaSuccess);
}

TEST_F(FakeRuntime, OnlyTimedEventsThatHaveHappenedHaveTimes) {
  cudaEvent_t start = record(stream);
  ASSERT_EQ(cudaMemsetAsync(allocate(1), 0, 4, stream), cudaSuccess);
  cudaEvent_t end = record(stream);
  float milliseconds = 0;
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
  ASSERT_EQ(cudaEventSynchronize(end), cudaSuccess);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaSuccess);
  EXPECT_GT(milliseconds, 0);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, record(stream, cudaEventDisableTiming)),
            cudaErrorInvalidResourceHandle);
}

TEST_F(FakeRuntime, AThreadNeedsTheRightCurrentDevice) {
  float* memory = allocate(1);
  std::jthread([&] {
    void* more = nullptr;
    EXPECT_EQ(cudaMalloc(&more, 4), cudaErrorDeviceUninitialized);
    EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
    ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
    EXPECT_EQ(cudaMemsetAsync(memory, 0, 4, stream), cudaErrorInvalidResourceHandle);
  }).join();
}

TEST_F(FakeRuntime, ACapturedCopyRunsOnlyWhenItsGraphDoes) {
  float* from = upload({7}, stream);
  float* to = upload({0}, stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
  ASSERT_EQ(copy(to, from, 1, stream), cudaSuccess);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  EXPECT_THAT(download(to, 1, stream), ElementsAre(0));
  ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  EXPECT_THAT(download(to, 1, stream), ElementsAre(7));
  ASSERT_EQ(cudaFree(from), cudaSuccess);
  EXPECT_UNDEFINED((cudaGraphLaunch(executable, stream), cudaStreamSynchronize(stream)),
                   "lie in no device allocation");
}

TEST_F(FakeRuntime, ACaptureFailsOnWhatWaitsOrAllocates) {
  float* memory = allocate(1);
  cudaEvent_t earlier = record(stream);
  float pageable = 0;
  void* more = nullptr;
  const std::vector<std::function<cudaError_t()>> forbidden = {
      [&] { return cudaStreamSynchronize(stream); },
      [&] { return cudaStreamQuery(stream); },
      [&] { return cudaMalloc(&more, 4); },
      [&] { return cudaFree(memory); },
      [&] { return cudaStreamWaitEvent(stream, earlier, 0); },
      [&] { return copy(memory, &pageable, 1, stream); }};
  for (const std::function<cudaError_t()>& call : forbidden) {
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    EXPECT_NE(call(), cudaSuccess);
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
  }
}

}  // namespace
}  // namespace fake_gpu
