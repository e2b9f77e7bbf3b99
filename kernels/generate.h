// From a generated call to source text: schedule, lower, emit. Needs no device.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/device/call.h"
#include "core/device/device.h"

namespace shardwright::internal {

// The scratch memory that the call's schedule needs on this kind of device.
int64_t generated_workspace_bytes(const Call& call, DeviceKind device);

struct CudaLaunch {
  std::string entry;  // An extern "C" __global__ function.
  std::array<uint32_t, 3> grid{1, 1, 1};
  std::array<uint32_t, 3> block{1, 1, 1};
  int blocks_per_core = 0;  // The most that may run at once, or 0 for as many as fit.

  auto operator<=>(const CudaLaunch&) const = default;
};

// A translation unit for NVRTC that includes nothing, and its launches in order. Every entry takes
// a pointer for each input, then each output, then the workspace, then an int64 for each argument.
// Calls that differ only in their name, buffers and argument values have the same text.
struct CudaSource {
  std::string text;
  std::vector<CudaLaunch> launches;

  auto operator<=>(const CudaSource&) const = default;
};

CudaSource generate_cuda(const Call& call);

// The source of `generate_cuda`, and then autotuning variants that may be faster on some GPU. All
// give the same bits, in the same workspace.
std::vector<CudaSource> generate_cuda_variants(const Call& call);

// Runs the loop nest that `device` would compile, on host memory: threads, shuffles and barriers
// included, floats in float64, every access checked.
void interpret(const Call& call, DeviceKind device, const Operands& operands);

}  // namespace shardwright::internal
