// Flash attention in float32 arithmetic. A block owns a tile of one head's queries, and goes
// through the keys a tile at a time with an online softmax, so no score is ever written to memory.
//
// The gradient makes the scores again from the log-sum-exp. Each of dq, dk and dv has a launch of
// its own, in which a block owns a tile of the result's rows. That repeats some matmuls, and in
// return no two blocks add to one element.
#include "kernels/library/attention.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/cuda/handwritten/tiles.h"

namespace shardwright::internal {
namespace {

constexpr const char* kScores = R"(
#define MINUS_INFINITY __uint_as_float(0xff800000u)
constexpr Index kGroup = kHeads / kKeyHeads;
typedef Tile<kTile, kTile> Scores;      // Queries by keys.
typedef Tile<kTile, kWidestTile> Heads;  // Positions by the elements of a head.

// These give 0 past the end of the sequence or of the head.
#define QUERY_LIKE(X, query, d) \
  ((query) < kQueries && (d) < kWidth ? READ_##X(batch, query, head, d) : 0.0f)
#define KEY_LIKE(X, key, d) \
  ((key) < kKeys && (d) < kWidth ? READ_##X(batch, key, head / kGroup, d) : 0.0f)

// Over the threads that share a row of a tile. Each gets the same bits.
SW_FUNCTION float row_sum(float value) {
#pragma unroll
  for (int mask = 1; mask < kSide; mask *= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

// A score is minus infinity where the query does not see the key, or either does not exist.
SW_FUNCTION Scores scores_of(OPERANDS, Staging& staging, Index batch, Index head,
                             Index first_query, Index first_key) {
  Scores scores;
  scores.add_product<true, true>(
      staging, 0, kWidth, [&](int x, Index d) { return QUERY_LIKE(Q, first_query + x, d); },
      [&](int x, Index d) { return KEY_LIKE(K, first_key + x, d); });
  Scores::each([&](int i, int j) {
    const Index query = first_query + Scores::row(i), key = first_key + Scores::column(j);
    const bool sees = query < kQueries && key < kKeys && (!kCausal || key <= query);
    scores.own[i][j] = sees ? scores.own[i][j] * kScale + BIAS : MINUS_INFINITY;
  });
  return scores;
}
)";

constexpr const char* kForward = R"(
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  constexpr Index kTiles = (kQueries + kTile - 1) / kTile;
  const Index block = blockIdx.x, head = block / kTiles % kHeads, batch = block / kTiles / kHeads;
  // Under a causal mask the last tiles have the most work, so they start first.
  const Index first_query = (kTiles - 1 - block % kTiles) * kTile;
  Heads result;
  // Each row's largest score so far, and this thread's share of its sum of exp(score - largest).
  float largest[Scores::kOwnRows], total[Scores::kOwnRows] = {};
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) largest[i] = MINUS_INFINITY;
  for (Index first_key = 0; first_key < (kCausal ? first_query + 1 : kKeys); first_key += kTile) {
    const Scores scores = scores_of(OPERAND_NAMES, staging, batch, head, first_query, first_key);
#pragma unroll
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      float top = largest[i];
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j) top = larger(top, scores.own[i][j]);
#pragma unroll
      for (int mask = 1; mask < kSide; mask *= 2) top = larger(top, __shfl_xor_sync(~0u, top, mask));
      // A row that has seen no key yet would subtract to NaN.
      const float shift = top == MINUS_INFINITY ? 0 : top;
      const float rescale = expf(largest[i] - shift);
      largest[i] = top;
      total[i] *= rescale;
#pragma unroll
      for (int j = 0; j < Heads::kOwnColumns; ++j) result.own[i][j] *= rescale;
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j) {
        const float weight = expf(scores.own[i][j] - shift);
        weights[Scores::row(i)][Scores::column(j)] = weight;
        total[i] += weight;
      }
    }
    result.add_product<true, false>(
        staging, 0, kTile, [&](int x, Index k) { return weights[x][k]; },
        [&](int d, Index k) { return KEY_LIKE(V, first_key + k, d); });
  }
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) total[i] = row_sum(total[i]);
  Heads::each([&](int i, int j) {
    const Index query = first_query + Heads::row(i), d = Heads::column(j);
    if (query >= kQueries || d >= kWidth) return;
    WRITE_O(batch, query, head, d, result.own[i][j] / total[i]);
    if (d == 0) WRITE_LSE(batch, head, query, largest[i] + logf(total[i]));
  });
}
)";

// With p = exp(score - lse), the gradient of a score is p (do . v - do . o).
constexpr const char* kBackward = R"(
// Writes do . o for each query of each head to the workspace, in the order of lse.
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dots(OPERANDS) {
  const Index at = (Index)blockIdx.x * kSide + threadIdx.x / kSide;
  const Index query = at % kQueries, head = at / kQueries % kHeads, batch = at / kQueries / kHeads;
  float dot = 0;
  for (int d = threadIdx.x % kSide; batch < kBatch && d < kWidth; d += kSide)
    dot = fmaf(READ_O(batch, query, head, d), READ_DO(batch, query, head, d), dot);
  dot = row_sum(dot);
  if (batch < kBatch && threadIdx.x % kSide == 0) workspace[at] = dot;
}

enum Wanted { kOfQueries, kOfKeys, kOfValues };

// What each query weighs each key with in the wanted gradient: p for dv, and else the gradient of
// q . k.
template <Wanted kWanted>
SW_FUNCTION void weigh(OPERANDS, Staging& staging, float (&weights)[kTile][kTile + 1], Index batch,
                       Index head, Index first_query, Index first_key) {
  const Scores scores = scores_of(OPERAND_NAMES, staging, batch, head, first_query, first_key);
  Scores dots;
  if constexpr (kWanted != kOfValues) {
    dots.add_product<true, true>(
        staging, 0, kWidth, [&](int x, Index d) { return QUERY_LIKE(DO, first_query + x, d); },
        [&](int x, Index d) { return KEY_LIKE(V, first_key + x, d); });
  }
  Scores::each([&](int i, int j) {
    const Index query = first_query + Scores::row(i);
    float weight = 0;
    if (scores.own[i][j] != MINUS_INFINITY) {
      weight = expf(scores.own[i][j] - READ_LSE(batch, head, query));
      if constexpr (kWanted != kOfValues)
        weight *= kScale * (dots.own[i][j] - workspace[(batch * kHeads + head) * kQueries + query]);
    }
    weights[Scores::row(i)][Scores::column(j)] = weight;
  });
}

extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dq(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  constexpr Index kTiles = (kQueries + kTile - 1) / kTile;
  const Index block = blockIdx.x, head = block / kTiles % kHeads, batch = block / kTiles / kHeads;
  const Index first_query = (kTiles - 1 - block % kTiles) * kTile;
  Heads result;
  for (Index first_key = 0; first_key < (kCausal ? first_query + 1 : kKeys); first_key += kTile) {
    weigh<kOfQueries>(OPERAND_NAMES, staging, weights, batch, head, first_query, first_key);
    result.add_product<true, false>(
        staging, 0, kTile, [&](int x, Index k) { return weights[x][k]; },
        [&](int d, Index k) { return KEY_LIKE(K, first_key + k, d); });
  }
  Heads::each([&](int i, int j) {
    const Index query = first_query + Heads::row(i), d = Heads::column(j);
    if (query < kQueries && d < kWidth) WRITE_DQ(batch, query, head, d, result.own[i][j]);
  });
}

// A block owns a tile of keys, and sums over all the query heads that share them.
template <Wanted kWanted>
SW_FUNCTION void sum_over_queries(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  constexpr Index kTiles = (kKeys + kTile - 1) / kTile;
  const Index block = blockIdx.x, first_key = block % kTiles * kTile;
  const Index key_head = block / kTiles % kKeyHeads, batch = block / kTiles / kKeyHeads;
  Heads result;
#pragma unroll 1
  for (Index head = key_head * kGroup; head < (key_head + 1) * kGroup; ++head) {
    for (Index first_query = kCausal ? first_key : 0; first_query < kQueries; first_query += kTile) {
      weigh<kWanted>(OPERAND_NAMES, staging, weights, batch, head, first_query, first_key);
      result.add_product<false, false>(
          staging, 0, kTile, [&](int x, Index k) { return weights[k][x]; },
          [&](int d, Index k) {
            return kWanted == kOfKeys ? QUERY_LIKE(Q, first_query + k, d)
                                      : QUERY_LIKE(DO, first_query + k, d);
          });
    }
  }
  Heads::each([&](int i, int j) {
    const Index key = first_key + Heads::row(i), d = Heads::column(j);
    if (key >= kKeys || d >= kWidth) return;
    if constexpr (kWanted == kOfKeys) {
      WRITE_DK(batch, key, key_head, d, result.own[i][j]);
    } else {
      WRITE_DV(batch, key, key_head, d, result.own[i][j]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dk(OPERANDS) {
  sum_over_queries<kOfKeys>(OPERAND_NAMES);
}
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dv(OPERANDS) {
  sum_over_queries<kOfValues>(OPERAND_NAMES);
}
)";

std::vector<std::string> operand_names(const Call& call) {
  std::vector<std::string> names = {"Q", "K", "V", "O", "LSE"};
  if (call.kind == kAttentionGradCall) names.insert(names.end(), {"DO", "DQ", "DK", "DV"});
  if (hides_keys(call)) names.insert(names.end() - std::ssize(call.outputs), "BIAS");
  return names;
}

Handwritten handwritten_attention(const Call& call) {
  const Shape& q = call.inputs[0].shape;
  const Shape& k = call.inputs[1].shape;
  const bool is_forward = call.kind == kAttentionCall;
  const int64_t tile = tile_for(std::max(q[1], k[1]));
  // One tile spans a whole head.
  const int64_t head_tile = blocks_for(q[3], tile_for(q[3])) * tile_for(q[3]);
  Handwritten made;
  made.source.text = fmt::format(
      "{}\nconstexpr Index kBatch = {}, kQueries = {}, kKeys = {}, kHeads = {}, kKeyHeads = {};\n"
      "constexpr int kWidth = {}, kTile = {};\n"
      "constexpr bool kCausal = {};\nconstexpr float kScale = {:a};\n#define BIAS {}\n{}{}",
      tile_prelude(call, operand_names(call), std::max(tile, head_tile)), q[0], q[1], k[1], q[2],
      k[2], q[3], tile, attr<bool>(call.attrs, "causal"), attr<double>(call.attrs, "scale"),
      hides_keys(call) ? "READ_BIAS(batch, query, 0, key)" : "0", kScores,
      is_forward ? kForward : kBackward);
  const auto over_tiles_of = [&](const Shape& owned, const char* entry) {
    return launch_of(call, entry, owned[0] * owned[2] * blocks_for(owned[1], tile), kTileThreads);
  };
  if (is_forward) {
    made.source.launches = {over_tiles_of(q, "attention")};
    return made;
  }
  const int64_t queries = q[0] * q[1] * q[2];
  made.source.launches = {launch_of(call, "attention_dots", blocks_for(queries, 16), kTileThreads),
                          over_tiles_of(q, "attention_dq"), over_tiles_of(k, "attention_dk"),
                          over_tiles_of(k, "attention_dv")};
  made.workspace_bytes = queries * size_of(DType::kFloat32);
  return made;
}

}  // namespace

HandwrittenEntry attention_fallback() {
  return {kAttentionCall, handwritten_attention, /*is_fallback=*/true};
}

// Its workspace is one float32 for each query of each head.
HandwrittenEntry attention_grad_fallback() {
  return {kAttentionGradCall, handwritten_attention, /*is_fallback=*/true};
}

}  // namespace shardwright::internal
