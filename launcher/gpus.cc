#include "launcher/gpus.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "kernels/devices.h"

namespace shardwright::internal {

bool workers_share_gpus() {
  const char* value = std::getenv("SHARDWRIGHT_SHARE_GPUS");
  return value != nullptr && std::string_view(value) == "1";
}

// NCCL lets ranks share a GPU only if it takes them to be on different hosts.
void prepare_gpu_worker(int rank) {
  if (!workers_share_gpus()) return;
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

int gpu_of(int rank) {
  return workers_share_gpus() ? rank % std::max(cuda_device_count(), 1) : rank;
}

}  // namespace shardwright::internal
