// What the kernels of one GPU share.
#pragma once

#include <functional>

#include "core/device/cuda_handles.h"
#include "core/device/device.h"

namespace shardwright::internal {

class Gpu {
 public:
  explicit Gpu(int ordinal);

  int ordinal() const { return ordinal_; }
  int attribute(cudaDeviceAttr which) const;
  // 90 for sm_90.
  int architecture() const;
  std::string name() const;

  // The compute stream. Makes this GPU the calling thread's current one.
  cudaStream_t stream() const;

  std::unique_ptr<Buffer> allocate(int64_t bytes) const;

  // Memory outside the plan's arena, for the length of one call. Reserving may move it.
  void reserve_scratch(int64_t bytes);
  std::byte* scratch() const { return scratch_->data(); }
  // Keeps the present scratch memory, for launches that were recorded with its address.
  std::shared_ptr<Buffer> hold_scratch() const { return scratch_; }

  // See Device.
  void mark_time();
  std::vector<double> take_intervals();
  // Times a few runs after a warm-up, and gives the shortest in milliseconds.
  double time(const std::function<void()>& launches);
  void before_timing(const std::function<void()>& prepare) { before_timing_ = prepare; }

  // Waits for the compute stream. See Device::watch.
  void synchronize() const;
  void watch(const std::function<void()>& check) { watch_ = check; }

 private:
  int ordinal_;
  Stream stream_;
  std::vector<Event> marks_;
  size_t marked_ = 0;
  std::shared_ptr<Buffer> scratch_;
  int64_t scratch_bytes_ = 0;
  std::function<void()> watch_;
  std::function<void()> before_timing_;
};

}  // namespace shardwright::internal
