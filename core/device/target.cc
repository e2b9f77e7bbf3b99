#include "core/device/target.h"

namespace shardwright::internal {
namespace {

AttentionLimits cudnn_attention(int architecture, bool training) {
  const int major = architecture / 10;
  // Ampere and Blackwell have heads of 256 too, but no gradient for them.
  const bool has_large_heads = major == 9 || (major <= 10 && !training);
  const int64_t largest_head = has_large_heads ? 256 : 128;
  return {.takes_every_form = false,
          .largest_head = major < 8 ? 0 : largest_head,
          // cuDNN reads 16 bytes at a time.
          .alignment = 8,
          .needs_bfloat16 = true,
          .takes_ragged = major == 9 || major == 10,
          .query_gradient_sums = major == 9 ? 1 : 2};
}

}  // namespace

Target make_target(DeviceKind device, const std::optional<GpuFacts>& gpu,
                   const TargetOptions& options) {
  // A CPU is always deterministic, and has no approximate instructions worth using.
  if (device == DeviceKind::kCpu) return {.fused_attention = options.fused_attention};
  return {.device = device,
          .groups_collectives = true,
          .ranks_share_cores = false,
          .batches_launches = true,
          .libraries_take_halves = true,
          .matmul_alignment = 16,
          .has_winograd = false,
          .reorders_convolutions = true,
          .has_getri = false,
          .attention =
              cudnn_attention(gpu ? gpu->architecture : kDefaultArchitecture, options.training),
          // A matmul does some 1,000 FLOPs in the time to read and write a float32, and needs 128
          // tiles of 128 x 256 to fill the GPU. Those FLOPs take some 6 ms, which is a hundred
          // times the pause while the host reads a number and queues the next launch.
          .chunks = {.least_rows = 1024,
                     .least_input_elements = int64_t{1} << 22,
                     .least_bytes = int64_t{128} << 20,
                     .usual_chunks = 4,
                     .least_flops_to_skip = int64_t{1} << 42},
          .fused_attention = options.fused_attention,
          .deterministic = options.deterministic,
          .quick_math = options.mixed_precision,
          // Ampere was the first to have it.
          .tf32 = options.tf32 && (gpu ? gpu->architecture : kDefaultArchitecture) >= 80};
}

}  // namespace shardwright::internal
