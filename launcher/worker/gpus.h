// Which GPU a worker uses.
#pragma once

#include "core/device/device_choice.h"

namespace shardwright::internal {

// Whether $SHARDWRIGHT_SHARE_GPUS is 1, which lets a host run more workers than it has GPUs. That
// is for checking a layout: it is slow.
bool workers_share_gpus();

// Called before the worker has a second thread, since it may set the environment.
void prepare_gpu_worker(int rank, bool deterministic);

// Throws unless this host can give so many workers that kind of device, by the rule of
// kernels/host_gpus.h.
void require_devices(DeviceChoice device, int workers);

// Returns the GPU, among the visible ones, of the worker that has this number on its host. A
// scheduler may have hidden all but its own.
int gpu_of(int local_rank, int visible);

}  // namespace shardwright::internal
