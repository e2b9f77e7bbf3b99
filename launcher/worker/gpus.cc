#include "launcher/worker/gpus.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "launcher/process.h"

namespace shardwright::internal {

bool workers_share_gpus() { return variable("SHARDWRIGHT_SHARE_GPUS") == "1"; }

// NCCL lets ranks share a GPU only if it takes them to be on different hosts.
void prepare_gpu_worker(int rank) {
  if (!workers_share_gpus()) return;
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

int gpu_of(int local_rank, int visible) { return local_rank % std::max(visible, 1); }

}  // namespace shardwright::internal
