// The reference device, with a GPU's habits: it records launches, and its kernels ask to be timed.
#pragma once

#include <utility>

#include "tests/host_device.h"

namespace shardwright::internal {

class WatchedDevice final : public HostDevice {
 public:
  // It outlives the device.
  struct Log {
    int64_t recordings = 0;
    int64_t recorded_launches = 0;
    std::vector<int64_t> allocations;
    int64_t filled_bytes = 0;
    // If there is one, each kernel's `tune` times it, and this sees the operands at that moment.
    std::function<void(const Call&, const Operands&)> on_timing;
  };

  explicit WatchedDevice(Log& log) : log_(log) {}

  std::unique_ptr<Buffer> allocate(int64_t bytes) override {
    log_.allocations.push_back(bytes);
    std::unique_ptr<Buffer> buffer = HostDevice::allocate(bytes);
    std::fill_n(buffer->data(), bytes, std::byte{0xff});  // NaN in every float type.
    return buffer;
  }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<std::shared_ptr<Kernel>> kernels = HostDevice::prepare(calls);
    for (size_t i = 0; i < calls.size(); ++i)
      kernels[i] = std::make_shared<Watched>(*this, *calls[i], kernels[i]);
    return kernels;
  }

  void before_timing(const std::function<void()>& prepare) override { before_timing_ = prepare; }
  void fill(std::byte* to, size_t bytes, std::span<const std::byte> pattern) override {
    log_.filled_bytes += static_cast<int64_t>(bytes);
    Device::fill(to, bytes, pattern);
  }

  // As on a GPU, a recording keeps the operands that it was made with.
  std::shared_ptr<Kernel> record(const std::function<void()>& launches) override {
    tape_ = std::make_shared<Tape>();
    launches();
    ++log_.recordings;
    log_.recorded_launches += std::ssize(tape_->launches);
    return std::exchange(tape_, nullptr);
  }

 private:
  struct Tape final : Kernel {
    void launch(const Operands& /*operands*/) override {
      for (const auto& [kernel, operands] : launches) kernel->launch(operands);
    }

    std::vector<std::pair<Kernel*, Operands>> launches;
  };

  class Watched final : public Kernel {
   public:
    Watched(WatchedDevice& device, const Call& call, std::shared_ptr<Kernel> kernel)
        : device_(device), call_(call), kernel_(std::move(kernel)) {}

    void launch(const Operands& operands) override {
      if (!device_.tape_) return kernel_->launch(operands);
      device_.tape_->launches.emplace_back(kernel_.get(), operands);
    }

    void tune(const Operands& operands) override {
      if (!device_.log_.on_timing) return;
      device_.before_timing_();
      device_.log_.on_timing(call_, operands);
      kernel_->launch(operands);
    }

   private:
    WatchedDevice& device_;
    const Call& call_;
    std::shared_ptr<Kernel> kernel_;
  };

  Log& log_;
  std::shared_ptr<Tape> tape_;  // While it records.
  std::function<void()> before_timing_;
};

}  // namespace shardwright::internal
