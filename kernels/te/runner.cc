#include "kernels/te/runner.h"

#include <fmt/format.h>
#include <pthread.h>

#include <mutex>
#include <thread>

#include "core/base/error.h"
#include "core/expr/te/nodes.h"
#include "kernels/devices.h"
#include "kernels/emit/cpu_source.h"
#include "kernels/generate.h"
#include "kernels/schedule/phases.h"

namespace shardwright::internal::te {
namespace {

struct Machine {
  std::mutex mutex;  // A device is used from one thread at a time.
  std::unique_ptr<Device> device;
  std::unique_ptr<internal::Buffer> workspace;
  int64_t workspace_bytes = -1;
};

struct Machines {
  std::mutex mutex;
  std::map<int, Machine> by_gpu;
};

// They are never destroyed. A forked child has none of their threads, so it makes its own.
Machine& machine_for(int gpu) {
  static Machines* machines = [] {
    pthread_atfork(nullptr, nullptr, [] { machines = new Machines(); });
    return new Machines();
  }();
  const std::lock_guard lock(machines->mutex);
  Machine& machine = machines->by_gpu[gpu];
  if (!machine.device)
    machine.device = gpu < 0
                         ? make_cpu_device(static_cast<int>(std::thread::hardware_concurrency()))
                         : make_cuda_device(gpu);
  return machine;
}

std::span<std::byte> bytes_of(const ArrayView& array) {
  return {array.as<std::byte>(),
          static_cast<size_t>(reach({0, array.dtype, 0, array.shape, array.strides}))};
}

bool overlap(const ArrayView& x, const ArrayView& y) {
  const std::span a = bytes_of(x);
  const std::span b = bytes_of(y);
  return x.gpu == y.gpu && !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

std::string fault_of(const ArrayView& array, const View& view, bool is_input) {
  if (array.shape != view.shape)
    return fmt::format("has the shape {}, not {}", to_string(array.shape), to_string(view.shape));
  if (!is_input && !array.writable) return "is read-only";
  for (size_t d = 0; d < view.shape.size() && array.size() > 0; ++d) {
    if (view.shape[d] > 1 && array.strides.at(d) != view.strides[d]) return "is not contiguous";
  }
  const int64_t alignment = array.gpu < 0 ? size_of(array.dtype) : codegen::kWidestAccess;
  return reinterpret_cast<uintptr_t>(array.data) % alignment == 0
             ? ""
             : fmt::format("does not start on a multiple of {} bytes", alignment);
}

}  // namespace

bool Runner::is_input(size_t k) const { return op_of(tensors_[k]).is_placeholder(); }

std::string Runner::source() const {
  if (target_ == DeviceKind::kCuda) return generate_cuda(call_).text;
  std::vector<std::string> functions;
  for (const codegen::Nest& nest : *call_.nests) functions.push_back(codegen::cpu_function(nest));
  return codegen::cpu_file(functions);
}

int Runner::check(const std::vector<ArrayView>& arrays) const {
  if (arrays.size() != tensors_.size())
    throw TypeError(fmt::format("the function takes {} array(s), one for each tensor, not {}",
                                tensors_.size(), arrays.size()));
  int gpu = -1;
  std::array<size_t, 2> counts{};
  for (size_t k = 0; k < arrays.size(); ++k) {
    const View& view = is_input(k) ? call_.inputs[counts[0]++] : call_.outputs[counts[1]++];
    const std::string title = fmt::format("the array for \"{}\"", tensors_[k].name());
    if (arrays[k].dtype != view.dtype)
      throw TypeError(fmt::format("{} is {}, not {}", title, to_string(arrays[k].dtype),
                                  to_string(view.dtype)));
    std::string fault = fault_of(arrays[k], view, is_input(k));
    for (size_t other = 0; other < arrays.size() && fault.empty() && !is_input(k); ++other) {
      if (other != k && overlap(arrays[k], arrays[other]))
        fault = fmt::format("shares memory with that for \"{}\"", tensors_[other].name());
    }
    if (arrays[k].gpu >= 0 && (target_ == DeviceKind::kCpu || (gpu >= 0 && gpu != arrays[k].gpu)))
      fault = "is on another device";
    if (!fault.empty()) throw ValueError(title + " " + fault);
    gpu = std::max(gpu, arrays[k].gpu);
  }
  return gpu;
}

void Runner::run(const std::vector<ArrayView>& arrays) {
  const int given = check(arrays);
  const int gpu = target_ == DeviceKind::kCpu ? -1 : std::max(given, 0);
  Machine& machine = machine_for(gpu);
  const std::lock_guard lock(machine.mutex);
  Device& device = *machine.device;
  const std::shared_ptr<Kernel> kernel = kernel_for(device);
  if (machine.workspace_bytes < call_.workspace_bytes) {
    machine.workspace = device.allocate(call_.workspace_bytes);
    machine.workspace_bytes = call_.workspace_bytes;
  }
  Operands operands{.workspace = machine.workspace->data()};
  std::map<size_t, std::unique_ptr<internal::Buffer>> copies;
  for (size_t k = 0; k < arrays.size(); ++k) {
    const std::span bytes = bytes_of(arrays[k]);
    std::byte* data = arrays[k].gpu == gpu
                          ? bytes.data()
                          : (copies[k] = device.allocate(std::ssize(bytes)))->data();
    if (arrays[k].gpu != gpu && is_input(k)) device.upload(data, bytes);
    (is_input(k) ? operands.inputs : operands.outputs).push_back(data);
  }
  kernel->launch(operands);
  for (const auto& [k, copy] : copies) {
    if (!is_input(k)) device.download(bytes_of(arrays[k]), copy->data());
  }
  device.synchronize();
}

std::shared_ptr<Kernel> Runner::kernel_for(Device& device) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Kernel>& kernel = kernels_[&device];
  const Call* call = &call_;
  if (!kernel) kernel = device.prepare({&call, 1})[0];
  return kernel;
}

void Runner::interpret(const std::vector<ArrayView>& arrays) const {
  if (check(arrays) >= 0) throw ValueError("interpret takes arrays on the host");
  std::vector<std::byte> workspace(call_.workspace_bytes, std::byte{0xff});
  Operands operands{.workspace = workspace.data()};
  for (size_t k = 0; k < arrays.size(); ++k)
    (is_input(k) ? operands.inputs : operands.outputs).push_back(arrays[k].as<std::byte>());
  internal::interpret(call_, target_, operands);
}

void* stream_of_gpu(int gpu) { return machine_for(gpu).device->native_stream().handle; }

std::unique_ptr<internal::Buffer> allocate_on_gpu(int gpu, int64_t bytes) {
  Machine& machine = machine_for(gpu);
  const std::lock_guard lock(machine.mutex);
  return machine.device->allocate(bytes);
}

}  // namespace shardwright::internal::te
