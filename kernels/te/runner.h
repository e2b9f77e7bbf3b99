// Runs a scheduled call on a user's arrays, on devices that the whole process shares.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/device/device.h"
#include "kernels/te/function.h"

namespace shardwright::internal::te {

class Runner {
 public:
  // `call` has a view for each of `tensors`: the placeholders are its inputs.
  Runner(Call call, shardwright::te::Tensors tensors, DeviceKind target)
      : call_(std::move(call)), tensors_(std::move(tensors)), target_(target) {}

  std::string source() const;
  void run(const std::vector<ArrayView>& arrays);
  void interpret(const std::vector<ArrayView>& arrays) const;

 private:
  // The GPU that the arrays are on, or -1.
  int check(const std::vector<ArrayView>& arrays) const;
  bool is_input(size_t k) const;
  std::shared_ptr<Kernel> kernel_for(Device& device);

  Call call_;
  shardwright::te::Tensors tensors_;
  DeviceKind target_;
  std::mutex mutex_;
  std::map<const Device*, std::shared_ptr<Kernel>> kernels_;
};

// Unscheduled, over arrays with these strides. Its reads are taken to be in bounds.
std::shared_ptr<Runner> make_runner(const shardwright::te::Tensors& tensors,
                                    const std::vector<Shape>& strides, DeviceKind target);

// For arrays on a GPU: the stream on which they are used, and memory for a result.
void* stream_of_gpu(int gpu);
std::unique_ptr<internal::Buffer> allocate_on_gpu(int gpu, int64_t bytes);

}  // namespace shardwright::internal::te
