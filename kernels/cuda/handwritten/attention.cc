// Flash attention in float32 arithmetic. A block owns a tile of one head's queries, and goes
// through the keys that they may see, a tile at a time and with an online softmax, so no score is
// ever written to memory.
//
// The gradient makes the scores again from the log-sum-exp. Each of dq, dk and dv has a launch of
// its own, in which a block owns a tile of the result's rows. That repeats some matmuls, and in
// return no two blocks add to one element.
//
// It computes a whole call that cuDNN has refused. With the attribute "part", it is the launches
// that come "before" or "after" cuDNN's, and computes only the queries that were not delegated.
#include <fmt/format.h>

#include <algorithm>

#include "kernels/cuda/handwritten/attention_tables.h"
#include "kernels/cuda/handwritten/tiles.h"

namespace shardwright::internal {
namespace {

constexpr const char* kScores = R"(
constexpr Index kGroup = kHeads / kKeyHeads;
typedef Tile<kTile, kTile> Scores;  // Queries by keys.
// Positions by the elements of a head.
typedef Tile<kTile, kWidthTile> KeyHeads;
typedef Tile<kTile, kValueWidthTile> ValueHeads;

// These give 0 past the end of the sequence or of the head.
#define QUERY_LIKE(X, width, query, d) \
  ((query) < kQueries && (d) < width ? READ_##X(batch, query, head, d) : 0.0f)
#define KEY_LIKE(X, width, key, d) \
  ((key) < kKeys && (d) < width ? READ_##X(batch, key, head / kGroup, d) : 0.0f)

// Over the threads that share a row of a tile. Each gets the same bits.
SW_FUNCTION float row_sum(float value) {
#pragma unroll
  for (int mask = 1; mask < kSide; mask *= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

// A score is minus infinity where the query is delegated or does not see the key, or either does
// not exist. `slopes` gets each score's derivative by q . k.
SW_FUNCTION Scores scores_of(OPERANDS, Staging& staging, Index batch, Index head,
                             Index first_query, Index first_key, Scores& slopes) {
  Scores scores;
  scores.add_product<true, true>(
      staging, 0, kWidth, [&](int x, Index d) { return QUERY_LIKE(Q, kWidth, first_query + x, d); },
      [&](int x, Index d) { return KEY_LIKE(K, kWidth, first_key + x, d); });
  Scores::each([&](int i, int j) {
    const Index query = first_query + Scores::row(i), key = first_key + Scores::column(j);
    float score = scores.own[i][j] * kScale;
    slopes.own[i][j] = kScale;
    if (kHasSoftcap) {
      const float ratio = tanhf(score / kSoftcap);
      score = kSoftcap * ratio;
      slopes.own[i][j] *= 1 - ratio * ratio;
    }
    const bool counts = query < kQueries && key < kKeys && !DELEGATED(batch, query) &&
                        sees(OPERAND_NAMES, batch, head, query, key);
    scores.own[i][j] = counts ? score + (float)READ_BIAS(batch, head, query, key) : MINUS_INFINITY;
  });
  return scores;
}

// Under a causal mask the last tiles have the most work, so they start first.
#define TAKE_QUERY_TILE                                                                    \
  const Index block = blockIdx.x, tile = kQueryTiles - 1 - block % kQueryTiles;            \
  const Index head = block / kQueryTiles % kHeads, batch = block / kQueryTiles / kHeads;   \
  if (!QUERY_TILE(batch, tile, kHasWork)) return;                                          \
  const Index first_query = tile * kTile, end_key = QUERY_TILE(batch, tile, kEnd)
)";

constexpr const char* kForward = R"(
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  TAKE_QUERY_TILE;
  ValueHeads result;
  // Each row's largest score so far, and this thread's share of its sum of exp(score - largest).
  // The sink is the first score, and is minus infinity if there is none.
  float largest[Scores::kOwnRows], total[Scores::kOwnRows];
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    largest[i] = READ_SINKS(head);
    total[i] = threadIdx.x % kSide == 0 && largest[i] != MINUS_INFINITY ? 1 : 0;
  }
  for (Index first_key = QUERY_TILE(batch, tile, kFirst); first_key < end_key; first_key += kTile) {
    Scores slopes;
    const Scores scores =
        scores_of(OPERAND_NAMES, staging, batch, head, first_query, first_key, slopes);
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
      for (int j = 0; j < ValueHeads::kOwnColumns; ++j) result.own[i][j] *= rescale;
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j) {
        const float weight = expf(scores.own[i][j] - shift);
        weights[Scores::row(i)][Scores::column(j)] = weight;
        total[i] += weight;
      }
    }
    result.add_product<true, false>(
        staging, 0, kTile, [&](int x, Index k) { return weights[x][k]; },
        [&](int d, Index k) { return KEY_LIKE(V, kValueWidth, first_key + k, d); });
  }
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) total[i] = row_sum(total[i]);
  ValueHeads::each([&](int i, int j) {
    const Index query = first_query + ValueHeads::row(i), d = ValueHeads::column(j);
    if (query >= kQueries || d >= kValueWidth || DELEGATED(batch, query)) return;
    WRITE_O(batch, query, head, d, total[i] == 0 ? 0.0f : result.own[i][j] / total[i]);
    if (d == 0) WRITE_LSE(batch, head, query, largest[i] + logf(total[i]));
  });
}
)";

// With p = exp(score - lse), the gradient of a score is p (do . v - do . o).
constexpr const char* kBackward = R"(
// Writes do . o to DOTS, for the queries of one tile and head.
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dots(OPERANDS) {
  TAKE_QUERY_TILE;
  if (end_key == 0) return;
  for (Index query = first_query + threadIdx.x / kSide; query < first_query + kTile; query += kSide) {
    float dot = 0;
    for (int d = threadIdx.x % kSide; query < kQueries && d < kValueWidth; d += kSide)
      dot = fmaf(READ_O(batch, query, head, d), READ_DO(batch, query, head, d), dot);
    dot = row_sum(dot);
    if (query < kQueries && threadIdx.x % kSide == 0) DOTS(batch, head, query) = dot;
  }
#ifdef WEIGHT_SUMS
  // Where a query's whole bias is as low as -1e9, its log-sum-exp has rounded to the largest score,
  // and p no longer sums to 1. So the gradient divides p by its sum.
  __shared__ Staging staging;
  float sums[Scores::kOwnRows] = {};
  for (Index first_key = QUERY_TILE(batch, tile, kFirst); first_key < end_key; first_key += kTile) {
    Scores slopes;
    const Scores scores =
        scores_of(OPERAND_NAMES, staging, batch, head, first_query, first_key, slopes);
    Scores::each([&](int i, int j) {
      if (scores.own[i][j] != MINUS_INFINITY)
        sums[i] += expf(scores.own[i][j] - READ_LSE(batch, head, first_query + Scores::row(i)));
    });
  }
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const Index query = first_query + Scores::row(i);
    const float sum = row_sum(sums[i]);
    if (query < kQueries && threadIdx.x % kSide == 0)
      WEIGHT_SUMS(batch, head, query) = sum + expf(READ_SINKS(head) - READ_LSE(batch, head, query));
  }
#endif
}

enum Wanted { kOfQueries, kOfKeys, kOfValues };

// What each query weighs each key with in the wanted gradient: p for dv, and else the gradient of
// q . k.
template <Wanted kWanted>
SW_FUNCTION void weigh(OPERANDS, Staging& staging, float (&weights)[kTile][kTile + 1], Index batch,
                       Index head, Index first_query, Index first_key) {
  Scores slopes, dots;
  const Scores scores =
      scores_of(OPERAND_NAMES, staging, batch, head, first_query, first_key, slopes);
  if constexpr (kWanted != kOfValues) {
    dots.add_product<true, true>(
        staging, 0, kValueWidth,
        [&](int x, Index d) { return QUERY_LIKE(DO, kValueWidth, first_query + x, d); },
        [&](int x, Index d) { return KEY_LIKE(V, kValueWidth, first_key + x, d); });
  }
  Scores::each([&](int i, int j) {
    const Index query = first_query + Scores::row(i);
    float weight = 0;
    if (scores.own[i][j] != MINUS_INFINITY) {
      weight = expf(scores.own[i][j] - READ_LSE(batch, head, query));
#ifdef WEIGHT_SUMS
      weight /= WEIGHT_SUMS(batch, head, query);
#endif
      if constexpr (kWanted != kOfValues)
        weight *= slopes.own[i][j] * (dots.own[i][j] - DOTS(batch, head, query));
    }
    weights[Scores::row(i)][Scores::column(j)] = weight;
  });
}

extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dq(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  TAKE_QUERY_TILE;
  KeyHeads result;
  for (Index first_key = QUERY_TILE(batch, tile, kFirst); first_key < end_key; first_key += kTile) {
    weigh<kOfQueries>(OPERAND_NAMES, staging, weights, batch, head, first_query, first_key);
    result.add_product<true, false>(
        staging, 0, kTile, [&](int x, Index k) { return weights[x][k]; },
        [&](int d, Index k) { return KEY_LIKE(K, kWidth, first_key + k, d); });
  }
  KeyHeads::each([&](int i, int j) {
    const Index query = first_query + KeyHeads::row(i), d = KeyHeads::column(j);
    if (query < kQueries && d < kWidth && !DELEGATED(batch, query))
      WRITE_DQ(batch, query, head, d, result.own[i][j]);
  });
}

// A block owns a tile of keys, and sums over all the query heads that share them. It adds to what
// cuDNN has written for the delegated queries.
template <Wanted kWanted, typename Heads>
SW_FUNCTION void sum_over_queries(OPERANDS) {
  __shared__ Staging staging;
  __shared__ float weights[kTile][kTile + 1];
  const Index block = blockIdx.x, tile = block % kKeyTiles, first_key = tile * kTile;
  const Index key_head = block / kKeyTiles % kKeyHeads, batch = block / kKeyTiles / kKeyHeads;
  if (!KEY_TILE(batch, tile, kHasWork)) return;
  const Index end_query = KEY_TILE(batch, tile, kEnd);
  Heads result;
  for (Index first_query = KEY_TILE(batch, tile, kFirst); first_query < end_query;
       first_query += kTile) {
    if (QUERY_TILE(batch, first_query / kTile, kFirst) >= first_key + kTile ||
        QUERY_TILE(batch, first_query / kTile, kEnd) <= first_key)
      continue;
#pragma unroll 1
    for (Index head = key_head * kGroup; head < (key_head + 1) * kGroup; ++head) {
      weigh<kWanted>(OPERAND_NAMES, staging, weights, batch, head, first_query, first_key);
      result.template add_product<false, false>(
          staging, 0, kTile, [&](int x, Index k) { return weights[k][x]; },
          [&](int d, Index k) {
            return kWanted == kOfKeys ? QUERY_LIKE(Q, kWidth, first_query + k, d)
                                      : QUERY_LIKE(DO, kValueWidth, first_query + k, d);
          });
    }
  }
  Heads::each([&](int i, int j) {
    const Index key = first_key + Heads::row(i), d = Heads::column(j);
    if (key >= kKeys || d >= (kWanted == kOfKeys ? kWidth : kValueWidth)) return;
    const bool adds = KEY_DELEGATED(batch, key);
    if constexpr (kWanted == kOfKeys) {
      const float before = adds ? READ_DK(batch, key, key_head, d) : 0.0f;
      WRITE_DK(batch, key, key_head, d, before + result.own[i][j]);
    } else {
      const float before = adds ? READ_DV(batch, key, key_head, d) : 0.0f;
      WRITE_DV(batch, key, key_head, d, before + result.own[i][j]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dk(OPERANDS) {
  sum_over_queries<kOfKeys, KeyHeads>(OPERAND_NAMES);
}
extern "C" __global__ void __launch_bounds__(kSide * kSide) attention_dv(OPERANDS) {
  sum_over_queries<kOfValues, ValueHeads>(OPERAND_NAMES);
}
)";

std::vector<std::string> operand_names(const AttentionLayout& layout) {
  // In the order of AttentionInput.
  constexpr std::array kOptional = {
      "STARTS", "QUERY_DOCUMENTS", "KEY_DOCUMENTS", "KEY_MASK", "MASK", "BIAS", "SINKS"};
  std::vector<std::string> names = {"Q", "K", "V"};
  if (layout.is_gradient) names.insert(names.end(), {"O", "LSE", "DO"});
  for (size_t kind = 0; kind < kOptional.size(); ++kind) {
    if (layout.spec.has(static_cast<AttentionInput>(kind))) names.emplace_back(kOptional[kind]);
  }
  if (layout.is_gradient) {
    names.insert(names.end(), {"DQ", "DK", "DV"});
  } else {
    names.insert(names.end(), {"O", "LSE"});
  }
  return names;
}

// One tile spans a whole head.
int64_t head_tile_for(int64_t width) {
  return blocks_for(width, tile_for(width)) * tile_for(width);
}

std::string attention_text(const Call& call, const AttentionLayout& layout,
                           const std::string& tables) {
  const int64_t width = call.inputs[0].shape[3];
  const int64_t value_width = call.inputs[2].shape[3];
  const int64_t widest = std::max({layout.tile, head_tile_for(width), head_tile_for(value_width)});
  const double softcap = layout.spec.softcap;
  return fmt::format(
      "{}{}constexpr int kWidth = {}, kWidthTile = {}, kValueWidth = {}, kValueWidthTile = {};\n"
      "constexpr bool kHasSoftcap = {};\nconstexpr float kScale = {:a}, kSoftcap = {:a};\n{}{}",
      tile_prelude(call, operand_names(layout), widest), tables, width, head_tile_for(width),
      value_width, head_tile_for(value_width), softcap > 0, layout.spec.scale,
      softcap > 0 ? softcap : 1.0, kScores, layout.is_gradient ? kBackward : kForward);
}

std::vector<CudaLaunch> attention_launches(const Call& call, const AttentionLayout& layout) {
  const auto over_tiles_of = [&](const View& owned, const char* entry) {
    const Shape& shape = owned.shape;
    return launch_of(call, entry, shape[0] * shape[2] * blocks_for(shape[1], layout.tile),
                     kTileThreads);
  };
  const View& q = call.inputs[0];
  const View& k = call.inputs[1];
  if (!layout.is_gradient) return {over_tiles_of(q, "attention")};
  return {over_tiles_of(q, "attention_dots"), over_tiles_of(q, "attention_dq"),
          over_tiles_of(k, "attention_dk"), over_tiles_of(k, "attention_dv")};
}

Handwritten handwritten_attention(const Call& call) {
  const bool is_whole = !call.attrs.contains("part");
  const AttentionLayout layout(call, is_whole ? Masking::kNone : masking_of(call));
  CudaSource source = attention_tables(call, layout);
  source.text = attention_text(call, layout, source.text);
  std::vector<CudaLaunch>& launches = source.launches;
  const std::vector<CudaLaunch> own = attention_launches(call, layout);
  if (is_whole) {
    launches.insert(launches.end(), own.begin(), own.end());
  } else if (attr<std::string>(call.attrs, "part") == "before") {
    if (layout.is_gradient) launches.push_back(attention_statistics_launch(call, layout));
  } else {
    launches = own;
    if (!layout.is_gradient) launches.push_back(attention_statistics_launch(call, layout));
  }
  return {std::move(source), layout.table_bytes};
}

}  // namespace

HandwrittenEntry attention_fallback() {
  return {kAttentionCall, handwritten_attention, /*is_fallback=*/true};
}

HandwrittenEntry attention_grad_fallback() {
  return {kAttentionGradCall, handwritten_attention, /*is_fallback=*/true};
}

}  // namespace shardwright::internal
