// A stream and some memory on a pretend GPU, for the tests of the stand-ins.
#pragma once

#include <gmock/gmock.h>

#include <vector>

#include "tests/fake_gpu/fake.h"

// Expects a stand-in to end the process, with a message that matches.
#define EXPECT_UNDEFINED(statement, message) \
  EXPECT_EXIT(statement, testing::ExitedWithCode(fake_gpu::kBrokenRuleStatus), message)

namespace fake_gpu {

using Floats = std::vector<float>;

class OnFakeGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("FAKE_GPUS") == nullptr) GTEST_SKIP() << "it runs only under with-fake-gpus";
    // A forked child would lack the thread that runs the streams.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    stream = make_stream();
  }

  static cudaStream_t make_stream() {
    cudaStream_t made = nullptr;
    EXPECT_EQ(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, 0), cudaSuccess);
    return made;
  }

  static float* allocate(size_t count) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, count * sizeof(float)), cudaSuccess);
    return static_cast<float*>(memory);
  }

  static cudaError_t copy(float* to, const float* from, size_t count, cudaStream_t on) {
    return cudaMemcpyAsync(to, from, count * sizeof(float), cudaMemcpyDefault, on);
  }

  static float* upload(const Floats& values, cudaStream_t on) {
    float* memory = allocate(values.size());
    EXPECT_EQ(copy(memory, values.data(), values.size(), on), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(on), cudaSuccess);
    return memory;
  }

  static Floats download(const float* memory, size_t count, cudaStream_t on) {
    Floats values(count);
    EXPECT_EQ(copy(values.data(), memory, count, on), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(on), cudaSuccess);
    return values;
  }

  cudaStream_t stream = nullptr;
};

}  // namespace fake_gpu
