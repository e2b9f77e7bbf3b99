// What the runtime needs from a back end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal {

// Device memory, aligned to kBufferAlignment.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual std::byte* data() = 0;
};

// Where one launch finds its operands. Each pointer is at its view's first element.
struct Operands {
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> outputs;
  std::vector<int64_t> arguments;
  std::byte* workspace = nullptr;
};

// A call that is ready to run.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // Queues the call on its device's compute stream. It allocates nothing.
  virtual void launch(const Operands& operands) = 0;
  // Before the first launch, if at all: autotunes, by timing several variants of the kernel. That
  // leaves junk in its outputs.
  virtual void tune(const Operands& /*operands*/) {}
};

// A compute stream as its vendor's libraries know it.
struct NativeStream {
  int ordinal = 0;
  void* handle = nullptr;
};

// One rank's device and its compute stream, used from one thread at a time. Work runs in the order
// in which it was queued; on the CPU, at once.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  virtual std::unique_ptr<Buffer> allocate(int64_t bytes) = 0;

  // One kernel for each call. All of a rank's calls come at once, so that they compile in parallel
  // and equal ones only once. The calls outlive the kernels, and so does the device.
  virtual std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) = 0;

  // `from` may be reused as soon as this returns.
  virtual void upload(std::byte* to, std::span<const std::byte> from) = 0;
  // Waits for the queued work, and for the copy.
  virtual void download(std::span<std::byte> to, const std::byte* from) = 0;
  virtual void synchronize() = 0;

  // Queues a reading of the device's clock.
  virtual void mark_time() = 0;
  // Waits for the readings since the last call, and gives the milliseconds from each to the next.
  virtual std::vector<double> take_intervals() = 0;

  // From now on it calls `prepare` whenever a kernel's `tune` is about to time something.
  virtual void before_timing(const std::function<void()>& /*prepare*/) {}
  // Writes `pattern` to `to` again and again, until `bytes` are written.
  virtual void fill(std::byte* to, size_t bytes, std::span<const std::byte> pattern) {
    for (size_t done = 0; done < bytes; done += pattern.size())
      upload(to + done, pattern.first(std::min(pattern.size(), bytes - done)));
  }

  // One kernel, of no operands, that queues what `launches` does, and more cheaply. Those launches
  // have all run before, and do not run now. Null where the device would gain nothing.
  virtual std::shared_ptr<Kernel> record(const std::function<void()>& /*launches*/) {
    return nullptr;
  }

  // For a communicator that queues its own work beside the compute stream. While the device waits
  // it keeps calling `check`, which throws if that work will never finish.
  virtual NativeStream native_stream() { return {}; }
  virtual void watch(const std::function<void()>& /*check*/) {}
};

}  // namespace shardwright::internal
