#include "parallel/chunking/policy.h"

#include <algorithm>
#include <numeric>

namespace shardwright::internal {

bool is_large_vocabulary(int64_t vocabulary, int64_t depth, const HeadChunkLimits& limits) {
  return vocabulary >= limits.least_columns && depth > 0 && vocabulary >= 2 * depth;
}

// Larger matmuls are faster, so there are more chunks than usual only where they stay large.
int64_t head_chunk_rows(const HeadMatmul& head, const HeadChunkLimits& limits) {
  constexpr int64_t kAmpleRows = 8192;
  constexpr int64_t kMostChunks = 16;
  constexpr int64_t kTile = 256;
  if (!is_large_vocabulary(head.vocabulary, head.depth, limits)) return head.rows;
  const int64_t wanted =
      std::clamp<int64_t>(head.rows / kAmpleRows, limits.usual_chunks, kMostChunks);
  const int64_t tile = std::gcd(kTile, limits.least_rows);
  const int64_t least_rows = std::max(limits.least_rows, limits.least_input_elements / head.depth);
  // Rounding up lets a sequence that has lost its last token be chunked as a whole one is.
  const int64_t tiles = (head.rows + tile - 1) / tile;
  const int64_t bytes = head.rows * head.columns * size_of(head.dtype);
  const int64_t chunks = std::min({wanted, tiles * tile / least_rows, bytes / limits.least_bytes});
  return chunks < 2 ? head.rows : (tiles + chunks - 1) / chunks * tile;
}

// The head has three matmuls, of two FLOPs a term.
bool skipping_pays(const HeadMatmul& head, const HeadChunkLimits& limits) {
  const auto logits = static_cast<double>(head_chunk_rows(head, limits) * head.columns);
  return 6 * logits * static_cast<double>(head.depth) >=
         static_cast<double>(limits.least_flops_to_skip);
}

}  // namespace shardwright::internal
