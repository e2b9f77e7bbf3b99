// Which GPU a worker uses.
#pragma once

namespace shardwright::internal {

// Whether $SHARDWRIGHT_SHARE_GPUS is 1, which lets a host run more workers than it has GPUs. That
// is for checking a layout: it is slow.
bool workers_share_gpus();

// Called before the worker has a second thread, since it may set the environment.
void prepare_gpu_worker(int rank);

// For the worker that has this number on its host, among the GPUs that it can see. A scheduler may
// have hidden all but its own.
int gpu_of(int local_rank, int visible);

}  // namespace shardwright::internal
