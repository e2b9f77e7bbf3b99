// Which GPU a worker uses.
#pragma once

namespace shardwright::internal {

// Whether $SHARDWRIGHT_SHARE_GPUS is 1, which lets a host run more workers than it has GPUs. That
// is for checking a layout: it is slow.
bool workers_share_gpus();

// Called before the worker has a second thread, since it may set the environment.
void prepare_gpu_worker(int rank);

int gpu_of(int rank);

}  // namespace shardwright::internal
