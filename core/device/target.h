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
  // False for cuDNN, whose rules are in kernels/library/cudnn_attention.h.
  bool takes_every_form = true;
  // The largest head size, or 0 if the device has no such kernel.
  int64_t largest_head = std::numeric_limits<int64_t>::max();
  // The head size, and each operand's offset and strides, are multiples of this many elements.
  int64_t alignment = 1;
  // Otherwise it takes float32 and float64.
  bool needs_bfloat16 = false;
  // Whether cuDNN takes ragged sequences in a workspace that grows only with their tokens.
  bool takes_ragged = false;
  // How many float32 sums of the queries' gradient cuDNN keeps in its workspace.
  int64_t query_gradient_sums = 0;
};

// How small a chunk of a large head's rows may be before the device loses speed. The defaults
// describe a CPU.
struct HeadChunkLimits {
  // Each chunk reads the whole weight and adds to its whole gradient, which this many rows repay.
  int64_t least_rows = 512;
  // Of the chunk's input, whose gradient is a matmul that must have a tile for each processor.
  int64_t least_input_elements = 0;
  int64_t least_bytes = int64_t{16} << 20;  // Of its logits.
  int64_t least_columns = 8192;             // A narrower result is no vocabulary.
  // Four chunks save three quarters of what can be saved, and more can be skipped more finely.
  int64_t usual_chunks = 8;
  // To skip the chunks whose targets are all ignored, the host waits for their count before each.
  // A chunk's matmuls must have this many FLOPs to repay that.
  int64_t least_flops_to_skip = 0;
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
  // The bytes to which the quickest matmul kernels need their operands' rows to be aligned.
  int64_t matmul_alignment = 1;
  // Whether the device has Winograd's method for 3 x 3 convolutions.
  bool has_winograd = true;
  // Whether the convolution library pads or reorders, in the workspace, the operands that its
  // fastest kernels cannot read.
  bool reorders_convolutions = false;
  // Whether the LAPACK library has getri, which inverts a matrix from its LU factors.
  bool has_getri = true;
  AttentionLimits attention = {};
  HeadChunkLimits chunks = {};

  // False runs attention a block of queries at a time, on matmuls and generated kernels.
  bool fused_attention = true;
  // Gives the attribute "deterministic" to the library calls that multiply matrices.
  bool deterministic = false;
  // Gives the attribute "quick_math" to generated calls, except those that initialise weights.
  bool quick_math = false;
  // Gives the attribute "tf32" to the library calls that multiply float32 matrices.
  bool tf32 = false;
};

struct TargetOptions {
  // Some GPUs have attention for larger heads than they have its gradient for.
  bool training = true;
  bool fused_attention = true;
  bool deterministic = false;
  bool mixed_precision = false;
  bool tf32 = false;  // A device that has no TF32 keeps to float32.
};

// With no `gpu`, a CUDA target has kDefaultArchitecture.
Target make_target(DeviceKind device, const std::optional<GpuFacts>& gpu = std::nullopt,
                   const TargetOptions& options = {});

}  // namespace shardwright::internal
