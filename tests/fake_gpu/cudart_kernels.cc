// The runtime's loading and launching of kernels, which the emulator runs.
#include <fmt/format.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "tests/fake_gpu/cubin.h"
#include "tests/fake_gpu/cudart.h"
#include "tests/fake_gpu/emulator.h"
#include "tests/fake_gpu/handles.h"

struct CUkern_st {
  std::string name;
  fake_gpu::KernelFacts facts;
  std::string architecture;
  size_t source_hash = 0;
  std::weak_ptr<fake_gpu::EmulatedCode> code;  // Its library owns it.
  int most_dynamic_shared_bytes = 0;
};

struct CUlib_st {
  std::shared_ptr<fake_gpu::EmulatedCode> code;
  std::map<std::string, cudaKernel_t> kernels;
};

namespace fake_gpu {
namespace {

auto& libraries = Handles<CUlib_st>::make("a library");
auto& kernels = Handles<CUkern_st>::make("a kernel");

int limit(cudaDeviceAttr which, int device = current_device()) {
  int value = 0;
  cudaDeviceGetAttribute(&value, which, device);
  return value;
}

cudaError_t need_image(const CUkern_st& kernel) {
  FAKE_GPU_TRY(need_current_device("loading " + kernel.name));
  const std::string own = fmt::format("sm_{}{}", model().major, model().minor);
  if (kernel.architecture.starts_with(own)) return cudaSuccess;
  return fail(cudaErrorNoKernelImageForDevice, fmt::format("{} is for {}, and the GPU is {}",
                                                           kernel.name, kernel.architecture, own));
}

// Registers are given to a warp in units of 8 for each thread.
int most_threads(const KernelFacts& facts) {
  const int warp_registers = std::max((facts.registers + 7) / 8, 1) * 8 * 32;
  return std::min({facts.most_threads, limit(cudaDevAttrMaxThreadsPerBlock),
                   limit(cudaDevAttrMaxRegistersPerBlock) / warp_registers * 32});
}

cudaError_t check_launch(const CUkern_st& kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  const bool grid_fits = std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= INT32_MAX &&
                         std::max(grid.y, grid.z) <= UINT16_MAX;
  if (!grid_fits || threads == 0 || threads > 1024 || block.z > 64) {
    return fail(cudaErrorInvalidConfiguration,
                fmt::format("{} has {} x {} x {} blocks of {} x {} x {} threads", kernel.name,
                            grid.x, grid.y, grid.z, block.x, block.y, block.z));
  }
  if (threads > most_threads(kernel.facts)) {
    return fail(cudaErrorLaunchOutOfResources,
                fmt::format("{} has {} threads a block, and its bounds and registers allow {}",
                            kernel.name, threads, most_threads(kernel.facts)));
  }
  if (shared_bytes <= kernel.most_dynamic_shared_bytes) return cudaSuccess;
  return fail(cudaErrorInvalidValue,
              fmt::format("{} asks for {} bytes of shared memory, and has opted in to {}",
                          kernel.name, shared_bytes, kernel.most_dynamic_shared_bytes));
}

}  // namespace
}  // namespace fake_gpu

using namespace fake_gpu;

cudaError_t cudaLibraryLoadFromFile(cudaLibrary_t* handle, const char* file,
                                    cudaJitOption* /*jit_options*/, void** /*jit_values*/,
                                    unsigned /*jit_count*/, cudaLibraryOption* /*options*/,
                                    void** /*values*/, unsigned /*count*/) {
  FAKE_GPU_TRY(need_current_device("cudaLibraryLoadFromFile"));
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(file, std::ios::binary).rdbuf()))
    return fail(cudaErrorFileNotFound, fmt::format("{} cannot be read", file));
  const std::optional<Cubin> cubin = read_cubin(bytes.view());
  if (!cubin) {
    return fail(cudaErrorInvalidKernelImage,
                fmt::format("{} is not a cubin that NVRTC made on fake GPUs", file));
  }
  CUlib_st library{std::make_shared<EmulatedCode>(cubin->source)};
  for (const auto& [name, facts] : cubin->kernels) {
    const int dynamic_bytes = std::max(
        limit(cudaDevAttrMaxSharedMemoryPerBlock) - static_cast<int>(facts.shared_bytes), 0);
    library.kernels[name] =
        kernels.add({name, facts, cubin->architecture, std::hash<std::string>()(cubin->source),
                     library.code, dynamic_bytes});
  }
  *handle = libraries.add(std::move(library));
  return cudaSuccess;
}

// The driver lets launches that are under way finish.
cudaError_t cudaLibraryUnload(cudaLibrary_t handle) {
  FAKE_GPU_TRY(need_no_capture("cudaLibraryUnload"));
  wait_for_all();
  const std::shared_ptr<CUlib_st> library = libraries.remove(handle);
  for (const auto& [name, kernel] : library->kernels) kernels.remove(kernel);
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t handle, const char* name) {
  const CUlib_st& library = *libraries.at(handle);
  if (!library.kernels.contains(name))
    return fail(cudaErrorSymbolNotFound, fmt::format("the library has no kernel {}", name));
  *kernel = library.kernels.at(name);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  const CUkern_st& kernel = *kernels.at(function);
  FAKE_GPU_TRY(need_image(kernel));
  *attributes = {};
  attributes->sharedSizeBytes = kernel.facts.shared_bytes;
  attributes->maxThreadsPerBlock = most_threads(kernel.facts);
  attributes->numRegs = kernel.facts.registers;
  attributes->maxDynamicSharedSizeBytes = kernel.most_dynamic_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t handle, cudaFuncAttribute which, int value,
                                            int device) {
  CUkern_st& kernel = *kernels.at(handle);
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize)
    return fail(cudaErrorInvalidValue, fmt::format("attribute {} is not imitated", int{which}));
  const int most = limit(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (value < 0 || value + kernel.facts.shared_bytes > most)
    return fail(cudaErrorInvalidValue, fmt::format("a block has at most {} shared bytes", most));
  kernel.most_dynamic_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                             size_t shared_bytes, cudaStream_t stream) {
  const std::shared_ptr<CUkern_st> kernel = kernels.at(function);
  FAKE_GPU_TRY(need_image(*kernel));
  FAKE_GPU_TRY(check_launch(*kernel, grid, block, shared_bytes));
  // The parameters are copied now, each to a place that is aligned for any type.
  std::vector<std::max_align_t> values;
  std::vector<size_t> places;
  for (const size_t bytes : kernel->facts.parameter_bytes) {
    places.push_back(values.size());
    values.resize(values.size() + 1 + bytes / sizeof(std::max_align_t));
    std::memcpy(&values[places.back()], *parameters++, bytes);
  }
  const std::string name = fmt::format("the kernel {} ({:x}, {} shared bytes)", kernel->name,
                                       kernel->source_hash, shared_bytes);
  return enqueue(stream, name, [=] {
    const std::shared_ptr<EmulatedCode> code = kernel->code.lock();
    if (!code) undefined_behaviour(name + " ran after its library was unloaded");
    std::vector<std::max_align_t> own = values;
    std::vector<void*> pointers;
    pointers.reserve(places.size());
    for (const size_t place : places) pointers.push_back(&own[place]);
    code->launch(kernel->name, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, pointers,
                 kernel_pointer);
  });
}
