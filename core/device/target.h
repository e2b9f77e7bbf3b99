// What the planner may assume of the devices that a plan is for. General code asks for a
// capability, and only `make_target` knows which kind of device has which.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "core/base/types.h"
#include "core/device/gpu_facts.h"

namespace shardwright::internal {

// What a device's fused (flash) attention takes.
struct AttentionLimits {
  // The largest head size, or 0 if the device has no such kernel.
  int64_t largest_head = std::numeric_limits<int64_t>::max();
  // The head size, and each operand's offset and strides, are multiples of this many elements.
  int64_t alignment = 1;
  int64_t least_queries = 0;
  // Otherwise it takes float32 and float64.
  bool needs_bfloat16 = false;
  // Whether keys are masked by a bias that is added to the scores. Otherwise the kernel is given
  // each query's first key.
  bool masks_by_bias = false;
  // With a mask, the sequence length is a multiple of this.
  int64_t mask_tile = 1;
  bool needs_workspace = false;
};

// The defaults describe a CPU.
struct Target {
  DeviceKind device = DeviceKind::kCpu;

  // Whether the communicator can run several collectives as one, which gradient buckets need.
  bool groups_collectives = false;
  // Whether the ranks of a node divide its cores among them.
  bool ranks_share_cores = true;
  // Whether a launch costs enough for equal kernels to be merged into one (horizontal fusion).
  bool batches_launches = false;

  // Whether the matmul and convolution libraries take 16-bit floats.
  bool libraries_take_halves = false;
  // Whether the device has Winograd's method for 3 x 3 convolutions.
  bool has_winograd = true;
  // Whether the convolution library copies its operands to another layout, in the workspace.
  bool reorders_convolutions = false;
  // Whether the LAPACK library has getri, which inverts a matrix from its LU factors.
  bool has_getri = true;
  AttentionLimits attention = {};

  // False picks attention's pure expansion, whose memory is quadratic in the sequence.
  bool fused_attention = true;
  // Gives the attribute "deterministic" to the library calls that multiply matrices.
  bool deterministic = false;
  // Gives the attribute "quick_math" to generated calls, except those that initialise weights.
  bool quick_math = false;
};

struct TargetOptions {
  // Some GPUs have attention for larger heads than they have its gradient for.
  bool training = true;
  bool fused_attention = true;
  bool deterministic = false;
  bool mixed_precision = false;
};

// With no `gpu`, a CUDA target has kDefaultArchitecture.
Target make_target(DeviceKind device, const std::optional<GpuFacts>& gpu = std::nullopt,
                   const TargetOptions& options = {});

}  // namespace shardwright::internal
