// Loads and launches the kernels that NVRTC compiled.
#include <map>

#include "kernels/cuda/compile.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/source.h"

namespace shardwright::internal {
namespace {

using Cubin = std::shared_ptr<std::remove_pointer_t<cudaLibrary_t>>;

Cubin load(const std::filesystem::path& cubin) {
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadFromFile(&library, cubin.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load " + cubin.string());
  return {library, cudaLibraryUnload};
}

dim3 to_dim3(const std::array<uint32_t, 3>& sizes) { return {sizes[0], sizes[1], sizes[2]}; }

class CompiledKernel final : public Kernel {
 public:
  CompiledKernel(Gpu& gpu, const Call& call, Cubin code, const std::vector<CudaLaunch>& launches)
      : gpu_(gpu),
        code_(std::move(code)),
        action_("launch " + call.name),
        uses_scratch_(cuda_scratch_bytes(call) > 0),
        values_(call.inputs.size() + call.outputs.size() + 1 + call.arguments.size()) {
    gpu.reserve_scratch(cuda_scratch_bytes(call));
    for (uint64_t& value : values_) parameters_.push_back(&value);
    for (const CudaLaunch& launch : launches) {
      cudaKernel_t kernel = nullptr;
      check(cudaLibraryGetKernel(&kernel, code_.get(), launch.entry.c_str()), action_);
      // This loads the code onto the GPU, which would otherwise stall the first step.
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kernel), action_);
      launches_.push_back({kernel, to_dim3(launch.grid), to_dim3(launch.block)});
    }
  }

  void launch(const Operands& operands) override {
    auto value = values_.begin();
    for (std::byte* input : operands.inputs) *value++ = reinterpret_cast<uint64_t>(input);
    for (std::byte* output : operands.outputs) *value++ = reinterpret_cast<uint64_t>(output);
    *value++ = reinterpret_cast<uint64_t>(uses_scratch_ ? gpu_.scratch() : operands.workspace);
    for (const int64_t argument : operands.arguments) *value++ = argument;
    cudaStream_t stream = gpu_.stream();
    for (const Launch& launch : launches_) {
      check(cudaLaunchKernel(launch.kernel, launch.grid, launch.block, parameters_.data(),
                             /*sharedMem=*/0, stream),
            action_);
    }
  }

 private:
  struct Launch {
    cudaKernel_t kernel;
    dim3 grid;
    dim3 block;
  };

  Gpu& gpu_;
  Cubin code_;
  std::string action_;
  bool uses_scratch_;
  std::vector<Launch> launches_;
  std::vector<uint64_t> values_;  // Every parameter is a pointer or an int64.
  std::vector<void*> parameters_;
};

}  // namespace

std::vector<std::shared_ptr<Kernel>> prepare_compiled(Gpu& gpu,
                                                      std::span<const Call* const> calls) {
  std::vector<std::string> texts;
  std::vector<std::vector<CudaLaunch>> launches;
  for (const Call* call : calls) {
    CudaSource source = cuda_source(*call);
    texts.push_back(std::move(source.text));
    launches.push_back(std::move(source.launches));
  }
  use_gpu(gpu.ordinal());
  std::map<std::string, Cubin> loaded;
  for (const auto& [text, cubin] : compile_cubins(texts, gpu.architecture())) {
    loaded[text] = load(cubin);
  }
  std::vector<std::shared_ptr<Kernel>> kernels;
  for (size_t i = 0; i < calls.size(); ++i) {
    kernels.push_back(
        std::make_shared<CompiledKernel>(gpu, *calls[i], loaded.at(texts[i]), launches[i]));
  }
  return kernels;
}

}  // namespace shardwright::internal
