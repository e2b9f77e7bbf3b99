#include "kernels/cuda/gpu.h"

#include <algorithm>

#include "core/backoff.h"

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

int Gpu::architecture() const {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, ordinal_), "identify its GPU");
    return value;
  };
  return 10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor);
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
