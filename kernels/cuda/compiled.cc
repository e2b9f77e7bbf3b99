// Loads and launches the kernels that NVRTC compiled.
#include <map>

#include "kernels/cuda/compile.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/source.h"
#include "kernels/tuning.h"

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

// One source of a call, on the GPU.
class Variant {
 public:
  Variant(const Gpu& gpu, Cubin code, const std::vector<CudaLaunch>& launches)
      : code_(std::move(code)) {
    for (const CudaLaunch& launch : launches) {
      const std::string action = "load the kernel " + launch.entry;
      cudaKernel_t kernel = nullptr;
      check(cudaLibraryGetKernel(&kernel, code_.get(), launch.entry.c_str()), action);
      // This loads the code onto the GPU, which would otherwise stall the first step.
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kernel), action);
      int padding = 0;
      if (launch.blocks_per_core > 0) {
        // Shared memory that nothing uses leaves a core no room for one more block.
        const int room = gpu.attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
        padding = room / (launch.blocks_per_core + 1);
        // If this fails, so does the launch, and the variant is passed over.
        cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        room / 2, gpu.ordinal());
        cudaGetLastError();
      }
      launches_.push_back({kernel, to_dim3(launch.grid), to_dim3(launch.block), padding});
    }
  }

  cudaError_t launch(void** parameters, cudaStream_t stream) const {
    for (const Launch& launch : launches_) {
      const cudaError_t status = cudaLaunchKernel(launch.kernel, launch.grid, launch.block,
                                                  parameters, launch.padding, stream);
      if (status != cudaSuccess) return status;
    }
    return cudaSuccess;
  }

 private:
  struct Launch {
    cudaKernel_t kernel;
    dim3 grid;
    dim3 block;
    int padding;
  };

  Cubin code_;
  std::vector<Launch> launches_;
};

// What equal calls share.
struct Variants {
  std::vector<CudaSource> sources;
  std::vector<Variant> loaded;  // The first is in use.

  std::string key() const {
    std::string text;
    for (const CudaSource& source : sources) {
      text += source.text;
      for (const CudaLaunch& launch : source.launches)
        text += fmt::format("{} {};", launch.grid[0], launch.blocks_per_core);
    }
    return text;
  }
};

class CompiledKernel final : public Kernel {
 public:
  CompiledKernel(Gpu& gpu, const Call& call, std::shared_ptr<Variants> variants)
      : gpu_(gpu),
        variants_(std::move(variants)),
        action_("launch " + call.name),
        uses_scratch_(cuda_scratch_bytes(call) > 0),
        values_(call.inputs.size() + call.outputs.size() + 1 + call.arguments.size()) {
    gpu.reserve_scratch(cuda_scratch_bytes(call));
    for (uint64_t& value : values_) parameters_.push_back(&value);
  }

  void launch(const Operands& operands) override { check(launch(operands, 0), action_); }

  void tune(const Operands& operands) override {
    std::vector<Variant>& loaded = variants_->loaded;
    if (loaded.size() == 1) return;
    const size_t best =
        fastest_variant(gpu_.name() + variants_->key(), loaded.size(), [&](size_t variant) {
          bool works = true;
          const double taken = gpu_.time([&] {
            works = works && launch(operands, variant) == cudaSuccess;
            cudaGetLastError();
          });
          return works ? std::optional(taken) : std::nullopt;
        });
    loaded = {loaded[best]};
  }

 private:
  cudaError_t launch(const Operands& operands, size_t variant) {
    auto value = values_.begin();
    for (std::byte* input : operands.inputs) *value++ = reinterpret_cast<uint64_t>(input);
    for (std::byte* output : operands.outputs) *value++ = reinterpret_cast<uint64_t>(output);
    *value++ = reinterpret_cast<uint64_t>(uses_scratch_ ? gpu_.scratch() : operands.workspace);
    for (const int64_t argument : operands.arguments) *value++ = argument;
    return variants_->loaded[variant].launch(parameters_.data(), gpu_.stream());
  }

  Gpu& gpu_;
  std::shared_ptr<Variants> variants_;
  std::string action_;
  bool uses_scratch_;
  std::vector<uint64_t> values_;  // Every parameter is a pointer or an int64.
  std::vector<void*> parameters_;
};

}  // namespace

std::vector<std::shared_ptr<Kernel>> prepare_compiled(Gpu& gpu,
                                                      std::span<const Call* const> calls) {
  std::map<CudaSource, std::shared_ptr<Variants>> distinct;
  std::vector<std::string> texts;
  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Call* call : calls) {
    std::shared_ptr<Variants>& variants = distinct[cuda_source(*call)];
    if (!variants) {
      variants = std::make_shared<Variants>(Variants{cuda_variants(*call), {}});
      for (const CudaSource& source : variants->sources) texts.push_back(source.text);
    }
    kernels.push_back(std::make_shared<CompiledKernel>(gpu, *call, variants));
  }
  use_gpu(gpu.ordinal());
  std::map<std::string, Cubin> cubins;
  for (const auto& [text, cubin] : compile_cubins(texts, gpu.architecture())) {
    cubins[text] = load(cubin);
  }
  for (const auto& [first, variants] : distinct) {
    for (const CudaSource& source : variants->sources)
      variants->loaded.emplace_back(gpu, cubins.at(source.text), source.launches);
  }
  return kernels;
}

}  // namespace shardwright::internal
