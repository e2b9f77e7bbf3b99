#include "tests/cuda/emulator.h"

#include "kernels/cuda/source.h"

namespace shardwright::internal {
namespace {

class Emulated final : public Kernel {
 public:
  Emulated(const Call& call, CudaSource source)
      : launches_(std::move(source.launches)),
        code_(std::move(source.text)),
        scratch_(cuda_scratch_bytes(call), std::byte{0xff}) {
    code_.compile();
  }

  void launch(const Operands& operands) override {
    Operands values = operands;
    if (!scratch_.empty()) values.workspace = scratch_.data();
    std::vector<void*> parameters;
    for (std::byte*& input : values.inputs) parameters.push_back(&input);
    for (std::byte*& output : values.outputs) parameters.push_back(&output);
    parameters.push_back(&values.workspace);
    for (int64_t& argument : values.arguments) parameters.push_back(&argument);
    for (const CudaLaunch& launch : launches_)
      code_.launch(launch.entry, launch.grid, launch.block, parameters);
  }

 private:
  std::vector<CudaLaunch> launches_;
  fake_gpu::EmulatedCode code_;
  std::vector<std::byte> scratch_;
};

}  // namespace

std::shared_ptr<Kernel> emulate(const Call& call) { return emulate(call, cuda_source(call)); }

std::shared_ptr<Kernel> emulate(const Call& call, CudaSource source) {
  return std::make_shared<Emulated>(call, std::move(source));
}

}  // namespace shardwright::internal
