// Loads the CUDA module, only when a GPU is to be used.
#include <fmt/format.h>

#include "core/base/error.h"
#include "core/io/shared_library.h"
#include "kernels/cuda/module.h"
#include "kernels/host_gpus.h"

namespace shardwright::internal {

std::string why_build_lacks_cuda() { return ""; }

std::unique_ptr<Device> make_cuda_device(int ordinal) {
  if (ordinal < 0 || ordinal >= cuda_device_count()) {
    throw Error(fmt::format("cannot use GPU {}: this process sees {}", ordinal, describe_gpus()));
  }
  const void* module = module_symbol("cuda", "shardwright_cuda_module");
  return static_cast<const CudaModule*>(module)->make_device(ordinal);
}

}  // namespace shardwright::internal
