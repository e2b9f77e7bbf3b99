#include "core/device/target.h"

namespace shardwright::internal {
namespace {

AttentionLimits cudnn_attention(int architecture, bool training) {
  const int major = architecture / 10;
  // Ampere and Blackwell have heads of 256 too, but no gradient for them.
  const bool has_large_heads = major == 9 || (major <= 10 && !training);
  const int64_t largest_head = has_large_heads ? 256 : 128;
  return {.largest_head = major < 8 ? 0 : largest_head,
          // cuDNN reads 16 bytes at a time.
          .alignment = 8,
          .least_queries = 2,
          .needs_bfloat16 = true,
          .masks_by_bias = true,
          // With a bias, a sequence that ends in half a tile of keys can get NaN for a gradient.
          .mask_tile = 128,
          .needs_workspace = true};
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
          .has_winograd = false,
          .reorders_convolutions = true,
          .has_getri = false,
          .attention =
              cudnn_attention(gpu ? gpu->architecture : kDefaultArchitecture, options.training),
          .fused_attention = options.fused_attention,
          .deterministic = options.deterministic,
          .quick_math = options.mixed_precision};
}

}  // namespace shardwright::internal
