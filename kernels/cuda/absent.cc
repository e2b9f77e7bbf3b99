// Stands in for the CUDA device in a build without it.
#include "core/error.h"
#include "kernels/devices.h"

namespace shardwright::internal {

int cuda_device_count() { return 0; }
std::string describe_gpus() { return "none: this build has no CUDA back end"; }

std::unique_ptr<Device> make_cuda_device(int /*ordinal*/) {
  throw Error("this build has no CUDA back end: it needs the CUDA Toolkit, cuDNN and NCCL");
}

}  // namespace shardwright::internal
