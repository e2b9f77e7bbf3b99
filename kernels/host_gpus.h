// The one rule for which kind of device a job gets: on a host with an NVIDIA GPU, a job runs on
// GPUs or is refused with the cause, unless it asks for the CPU.
#pragma once

#include <string>

#include "core/device/device_choice.h"

namespace shardwright::internal {

// What was asked for; or else CUDA if this host has an NVIDIA GPU, even one that cannot be used.
// $CUDA_VISIBLE_DEVICES set to nothing or to -1 asks for the CPU. It refuses nothing, so that any
// host can plan.
DeviceChoice choose_device(DeviceChoice wanted = {});

// Throws unless this process can use so many GPUs. A GPU whose driver fails is an Error, since that
// may pass. Too few GPUs, or a build without CUDA, is a ValueError.
void require_gpus(int needed);

// For a worker, whose coordinator may have had no GPU to go by. Throws an Error if the job is on
// the CPU without having asked for it, and this host has a GPU.
void refuse_silent_cpu(DeviceChoice device);

// Empty in a build that has the CUDA back end.
std::string why_build_lacks_cuda();

}  // namespace shardwright::internal
