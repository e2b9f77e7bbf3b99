#include "kernels/cuda/gpu.h"

#include <algorithm>
#include <utility>

#include "core/base/backoff.h"

namespace shardwright::internal {
namespace {

class GpuBuffer final : public Buffer {
 public:
  explicit GpuBuffer(void* memory) : memory_(static_cast<std::byte*>(memory)) {}
  std::byte* data() override { return memory_.get(); }

 private:
  Owned<std::byte*, cudaFree> memory_;
};

}  // namespace

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  use_gpu(ordinal);
  stream_ = make_stream(/*priority=*/0);
}

int Gpu::attribute(cudaDeviceAttr which) const {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, ordinal_), "identify its GPU");
  return value;
}

int Gpu::architecture() const {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
         attribute(cudaDevAttrComputeCapabilityMinor);
}

std::string Gpu::name() const {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal_), "identify its GPU");
  return properties.name;
}

cudaStream_t Gpu::stream() const {
  use_gpu(ordinal_);
  return stream_.get();
}

std::unique_ptr<Buffer> Gpu::allocate(int64_t bytes) const {
  use_gpu(ordinal_);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure its GPU's memory");
  void* memory = nullptr;
  check(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)),
        fmt::format("allocate {} MiB on GPU {}, where {} of {} MiB are free", bytes >> 20, ordinal_,
                    free >> 20, total >> 20));
  return std::make_unique<GpuBuffer>(memory);
}

void Gpu::reserve_scratch(int64_t bytes) {
  if (bytes <= scratch_bytes_) return;
  synchronize();
  scratch_ = allocate(bytes);
  scratch_bytes_ = bytes;
}

void Gpu::mark_time() {
  cudaStream_t compute = stream();
  if (marked_ == marks_.size()) marks_.push_back(make_event(cudaEventDefault));
  check(cudaEventRecord(marks_[marked_++].get(), compute), "read its GPU's clock");
}

std::vector<double> Gpu::take_intervals() {
  const size_t count = std::exchange(marked_, 0);
  synchronize();
  std::vector<double> intervals;
  for (size_t i = 1; i < count; ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks_[i - 1].get(), marks_[i].get()),
          "read its GPU's clock");
    intervals.push_back(milliseconds);
  }
  return intervals;
}

double Gpu::time(const std::function<void()>& launches) {
  constexpr int kRuns = 5;
  if (before_timing_) before_timing_();
  launches();
  mark_time();
  for (int run = 0; run < kRuns; ++run) {
    launches();
    mark_time();
  }
  const std::vector<double> intervals = take_intervals();
  return *std::min_element(intervals.begin(), intervals.end());
}

void Gpu::synchronize() const {
  if (!watch_) return check(cudaStreamSynchronize(stream()), "finish its work");
  // The stream may be waiting for a collective whose peer has died.
  for (const Backoff backoff(std::chrono::microseconds(50));; backoff.pause()) {
    const cudaError_t status = cudaStreamQuery(stream());
    // After the query, because an abort lets the stream finish with wrong results.
    watch_();
    if (status != cudaErrorNotReady) return check(status, "finish its work");
  }
}

}  // namespace shardwright::internal
