// The CPU as a device: host memory, and kernels that run at once on its threads.
#include <fmt/format.h>
#include <sys/mman.h>

#include <chrono>

#include "core/base/error.h"
#include "core/expr/evaluate.h"
#include "kernels/cpu/jit.h"
#include "kernels/cpu/library.h"
#include "kernels/devices.h"
#include "kernels/table.h"

namespace shardwright::internal {
namespace {

// Pages of its own: they take memory only once touched, and go back to the system at once.
class HostBuffer : public Buffer {
 public:
  explicit HostBuffer(int64_t bytes)
      : bytes_(std::max<int64_t>(bytes, 1)),
        data_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data_ == MAP_FAILED) throw Error(fmt::format("out of memory: cannot get {} bytes", bytes));
    // Matmuls walk many pages at once.
    madvise(data_, bytes_, MADV_HUGEPAGE);
  }
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer() override { munmap(data_, bytes_); }

  std::byte* data() override { return static_cast<std::byte*>(data_); }

 private:
  size_t bytes_;
  void* data_;
};

class Evaluated : public Kernel {
 public:
  explicit Evaluated(const Call& call) : call_(call) {}

  void launch(const Operands& operands) override { evaluate(call_, operands); }

 private:
  const Call& call_;
};

class CpuDevice : public Device {
 public:
  CpuDevice(int threads, bool compiles) : context_(threads), compiles_(compiles) {}

  DeviceKind kind() const override { return DeviceKind::kCpu; }

  std::unique_ptr<Buffer> allocate(int64_t bytes) override {
    return std::make_unique<HostBuffer>(bytes);
  }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<const Call*> to_compile;
    std::vector<std::shared_ptr<Kernel>> kernels;
    for (const Call* call : calls) {
      const bool compiled = compiles_ && call->kind == CallKind::kGenerated;
      if (compiled) to_compile.push_back(call);
      kernels.push_back(compiled ? nullptr : make_kernel(*call));
    }
    if (to_compile.empty()) return kernels;

    const auto parallel_for = [this](int64_t tasks, const std::function<void(int64_t)>& work) {
      context_.pool.run(tasks, [&](int64_t task, int) { work(task); });
    };
    const std::vector<std::shared_ptr<Kernel>> compiled = compile_for_cpu(to_compile, parallel_for);
    auto next = compiled.begin();
    for (std::shared_ptr<Kernel>& kernel : kernels) {
      if (!kernel) kernel = *next++;
    }
    return kernels;
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    std::copy(from.begin(), from.end(), to);
  }

  void download(std::span<std::byte> to, const std::byte* from) override {
    std::copy_n(from, to.size(), to.begin());
  }

  void synchronize() override {}

  void mark_time() override { marks_.push_back(Clock::now()); }

  std::vector<double> take_intervals() override {
    std::vector<double> intervals;
    for (size_t i = 1; i < marks_.size(); ++i)
      intervals.push_back(
          std::chrono::duration<double, std::milli>(marks_[i] - marks_[i - 1]).count());
    marks_.clear();
    return intervals;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::shared_ptr<Kernel> make_kernel(const Call& call) {
    if (call.kind == CallKind::kGenerated) return std::make_shared<Evaluated>(call);
    if (const CpuKernelEntry* entry = find_entry(cpu_kernels(), call.kind))
      return entry->make(call, context_);
    throw Error(fmt::format("the CPU has no kernel for a {} call", describe(call.kind)));
  }

  CpuContext context_;
  bool compiles_;
  std::vector<Clock::time_point> marks_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(int threads) {
  return std::make_unique<CpuDevice>(threads, /*compiles=*/true);
}

std::unique_ptr<Device> make_reference_device() {
  return std::make_unique<CpuDevice>(1, /*compiles=*/false);
}

}  // namespace shardwright::internal
