// Stands in for the CUDA device in a build without it.
#include "core/base/error.h"
#include "kernels/devices.h"
#include "kernels/host_gpus.h"

namespace shardwright::internal {

std::string why_build_lacks_cuda() {
  return "this build has no CUDA back end, which takes the CUDA Toolkit, cuDNN and NCCL to build";
}

std::unique_ptr<Device> make_cuda_device(int /*ordinal*/) { throw Error(why_build_lacks_cuda()); }

}  // namespace shardwright::internal
