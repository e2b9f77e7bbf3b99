#include "launcher/worker/gpus.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "kernels/host_gpus.h"
#include "launcher/os/process.h"

namespace shardwright::internal {

bool workers_share_gpus() { return variable("SHARDWRIGHT_SHARE_GPUS") == "1"; }

void prepare_gpu_worker(int rank, bool deterministic) {
  // Sums that an NVSwitch makes (NVLS) may differ from call to call. This switch covers all such
  // algorithms, where NCCL_ALGO=^NVLS would leave NVLSTree on, and it leaves NCCL_ALGO to the user.
  // It overrides a cluster's own setting, which was not made with this job in mind.
  if (deterministic) setenv("NCCL_NVLS_ENABLE", "0", 1);
  if (!workers_share_gpus()) return;
  // NCCL lets ranks share a GPU only if it takes them to be on different hosts.
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

void require_devices(DeviceChoice device, int workers) {
  refuse_silent_cpu(device);
  if (device == DeviceKind::kCuda) require_gpus(workers_share_gpus() ? 1 : workers);
}

int gpu_of(int local_rank, int visible) { return local_rank % std::max(visible, 1); }

}  // namespace shardwright::internal
