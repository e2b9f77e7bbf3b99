// Stands for libshardwright_cuda.so: the CPU's kernels, on a stream of nvidia_double.cc.
#include "core/backoff.h"
#include "core/cuda/handles.h"
#include "kernels/cuda/module.h"

namespace shardwright::internal {
namespace {

class PretendGpu final : public Device {
 public:
  explicit PretendGpu(int ordinal) : ordinal_(ordinal) { use_gpu(ordinal); }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::unique_ptr<Buffer> allocate(int64_t bytes) override { return cpu_->allocate(bytes); }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<std::shared_ptr<Kernel>> kernels = cpu_->prepare(calls);
    for (std::shared_ptr<Kernel>& kernel : kernels)
      kernel = std::make_shared<InTurn>(*this, kernel);
    return kernels;
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    synchronize();
    cpu_->upload(to, from);
  }

  void download(std::span<std::byte> to, const std::byte* from) override {
    synchronize();
    cpu_->download(to, from);
  }

  void synchronize() override {
    for (const Backoff backoff(std::chrono::milliseconds(1));; backoff.pause()) {
      const cudaError_t status = cudaStreamQuery(stream_.get());
      if (watch_) watch_();
      if (status == cudaSuccess) return;
    }
  }

  void mark_time() override { cpu_->mark_time(); }
  std::vector<double> take_intervals() override { return cpu_->take_intervals(); }
  NativeStream native_stream() override { return {ordinal_, stream_.get()}; }
  void watch(const std::function<void()>& check) override { watch_ = check; }

 private:
  // Runs after what the stream has been told to wait for.
  struct InTurn final : Kernel {
    InTurn(PretendGpu& gpu, std::shared_ptr<Kernel> kernel) : gpu(gpu), kernel(std::move(kernel)) {}

    void launch(const Operands& operands) override {
      gpu.synchronize();
      kernel->launch(operands);
    }

    PretendGpu& gpu;
    std::shared_ptr<Kernel> kernel;
  };

  int ordinal_;
  std::unique_ptr<Device> cpu_ = make_cpu_device(1);
  Stream stream_ = make_stream(0);
  std::function<void()> watch_;
};

std::unique_ptr<Device> make_device(int ordinal) { return std::make_unique<PretendGpu>(ordinal); }

}  // namespace

const CudaModule shardwright_cuda_module = {make_device};

}  // namespace shardwright::internal
