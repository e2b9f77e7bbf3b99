// The back ends.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/device/device.h"
#include "core/device/gpu_facts.h"

namespace shardwright::internal {

// Compiles generated calls with the host's compiler, and runs on `threads` threads.
std::unique_ptr<Device> make_cpu_device(int threads);

// Like the CPU device on one thread, but runs generated calls by `evaluate`, so nothing compiles.
std::unique_ptr<Device> make_reference_device();

// The GPUs that this process can use: 0 with no driver, or in a build without CUDA.
int cuda_device_count();

// As in "8 x NVIDIA H100 80GB HBM3, CUDA driver 13.0", or why there are none.
std::string describe_gpus();

// This process's first GPU, or nothing where `cuda_device_count` is 0. Only the driver is asked, so
// no library is loaded and no context takes memory on the GPU.
std::optional<GpuFacts> local_gpu();

// Throws an Error that says why, where there is no such GPU.
std::unique_ptr<Device> make_cuda_device(int ordinal);

}  // namespace shardwright::internal
