// The base of the tests' own devices. It passes all that they leave alone to the reference device.
#pragma once

#include "kernels/devices.h"

namespace shardwright::internal {

class HostDevice : public Device {
 public:
  DeviceKind kind() const override { return inner_->kind(); }
  std::unique_ptr<Buffer> allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    return inner_->prepare(calls);
  }
  void upload(std::byte* to, std::span<const std::byte> from) override { inner_->upload(to, from); }
  void download(std::span<std::byte> to, const std::byte* from) override {
    inner_->download(to, from);
  }
  void synchronize() override {}
  void mark_time() override { inner_->mark_time(); }
  std::vector<double> take_intervals() override { return inner_->take_intervals(); }

 protected:
  Device& reference() { return *inner_; }

 private:
  std::unique_ptr<Device> inner_ = make_reference_device();
};

}  // namespace shardwright::internal
