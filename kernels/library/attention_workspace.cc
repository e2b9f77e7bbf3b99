#include "kernels/library/attention_workspace.h"

namespace shardwright::internal {
namespace {

// Tile counters, descriptors and alignment.
constexpr int64_t kBookkeepingBytes = int64_t{1} << 20;

int64_t whole_tiles(int64_t extent, int64_t tile) { return (extent + tile - 1) / tile * tile; }

}  // namespace

int64_t cudnn_attention_workspace_bytes(const Call& call) {
  if (call.kind == CallKind::kAttention) return kBookkeepingBytes;
  const Shape& q = call.inputs[0].shape;
  const Shape& k = call.inputs[1].shape;
  const int64_t heads = q[0] * q[2];
  const int64_t width = whole_tiles(q[3], 64);
  // dq is summed in float32, beside two statistics for each row. Ampere's engines keep two sums.
  int64_t floats = heads * whole_tiles(q[1], 128) * (2 * width + 2);
  // Grouped heads get a bfloat16 dk and dv for each query head, which are then reduced.
  if (q[2] != k[2]) floats += heads * whole_tiles(k[1], 128) * width;
  // With no atomics, the gradient of the scores is stored, in bfloat16.
  if (has_flag(call, "deterministic"))
    floats += heads * whole_tiles(q[1], 128) * whole_tiles(k[1], 128) / 2;
  return kBookkeepingBytes + floats * size_of(DType::kFloat32);
}

}  // namespace shardwright::internal
