// Turns attention's masks into cuDNN's ragged sequences, or into its dense bias, on the device.
//
// A *run* is a longest range of unmasked keys of one document. A query's *span* reaches from the
// first key that it sees to the last, and is *gapless* if it sees all that lie between. Adjacent
// queries form a *sequence* if their spans are gapless, and are what the band makes of one range of
// keys. For example, under a causal band, with the keys at 0 and 7 masked:
//
//   position   0     1     2     3     4     5     6     7
//   document   A     A     A     B     B     A     C     C
//   span       none  1..1  1..2  3..3  3..4  1..5  6..6  6..6
//
// Queries 1..2, 3..4 and 6..7 are sequences, over the keys 1..2, 3..4 and 6..6, and are delegated
// to cuDNN. Query 0 sees nothing, and query 5 has a gap. Those two are left to our own kernel.
#include "kernels/cuda/handwritten/attention_tables.h"

#include <fmt/format.h>

#include "kernels/emit/c_text.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kSampleThreads = 1024;
constexpr int64_t kTableThreads = 256;

constexpr const char* kMasks = R"(
#define MINUS_INFINITY __uint_as_float(0xff800000u)
// An absent input hides nothing.
#ifndef READ_STARTS
#define READ_STARTS(batch, query) 0
#endif
#ifndef READ_KEY_DOCUMENTS
#define READ_QUERY_DOCUMENTS(batch, query) 0
#define READ_KEY_DOCUMENTS(batch, key) 0
#endif
#ifndef READ_KEY_MASK
#define READ_KEY_MASK(batch, key) true
#endif
#ifndef READ_MASK
#define READ_MASK(batch, head, query, key) true
#endif
#ifndef READ_BIAS
#define READ_BIAS(batch, head, query, key) 0.0f
#endif
#ifndef READ_SINKS
#define READ_SINKS(head) MINUS_INFINITY
#endif
// Whether cuDNN computes a query, and whether it writes a key's gradients.
#ifndef DELEGATED
#define DELEGATED(batch, query) false
#define KEY_DELEGATED(batch, key) false
#elif !defined(KEY_DELEGATED)
#define KEY_DELEGATED(batch, key) true
#endif

// The columns of the tables that hold ranges. A range excludes its end.
enum { kFirst, kEnd, kHasWork };
constexpr int kQueryTiles = (kQueries + kTile - 1) / kTile, kKeyTiles = (kKeys + kTile - 1) / kTile;

SW_FUNCTION int least(int a, int b) { return a < b ? a : b; }
SW_FUNCTION int most(int a, int b) { return a > b ? a : b; }

SW_FUNCTION bool same_document(OPERANDS, Index batch, Index query, Index key) {
  return (long long)READ_QUERY_DOCUMENTS(batch, query) == (long long)READ_KEY_DOCUMENTS(batch, key);
}

SW_FUNCTION bool sees(OPERANDS, Index batch, Index head, Index query, Index key) {
  return key - query >= kLowest && key - query <= kHighest &&
         key >= (long long)READ_STARTS(batch, query) && READ_KEY_MASK(batch, key) &&
         same_document(OPERAND_NAMES, batch, query, key) && READ_MASK(batch, head, query, key);
}

// Gives our own kernel its work, for one sample. QUERY_TILE has the keys that a tile's undelegated
// queries may see, and KEY_TILE the queries that may see a tile's keys. A tile has work unless
// cuDNN's results for it are complete.
extern "C" __global__ void __launch_bounds__(kSampleThreads) attention_tiles(OPERANDS) {
  const int batch = blockIdx.x;
  for (int tile = threadIdx.x; tile < kQueryTiles; tile += kSampleThreads) {
    int first = kKeys, end = 0, has_work = 0;
#pragma unroll 8
    for (int query = tile * kTile; query < least((tile + 1) * kTile, kQueries); ++query) {
      if (DELEGATED(batch, query)) continue;
      has_work = 1;
      if (SPAN(batch, query, kFirst) >= SPAN(batch, query, kEnd)) continue;
      first = least(first, SPAN(batch, query, kFirst));
      end = most(end, SPAN(batch, query, kEnd));
    }
    QUERY_TILE(batch, tile, kFirst) = first;
    QUERY_TILE(batch, tile, kEnd) = end;
    QUERY_TILE(batch, tile, kHasWork) = has_work;
  }
  __syncthreads();
  for (int tile = threadIdx.x; tile < kKeyTiles; tile += kSampleThreads) {
    const int first_key = tile * kTile, end_key = least(first_key + kTile, kKeys);
    int first = kQueries, end = 0;
#pragma unroll 8
    for (int other = 0; other < kQueryTiles; ++other) {
      if (QUERY_TILE(batch, other, kFirst) >= end_key || QUERY_TILE(batch, other, kEnd) <= first_key)
        continue;
      first = least(first, other * kTile);
      end = (other + 1) * kTile;
    }
    int has_work = first < end;
#pragma unroll 8
    for (int key = first_key; key < end_key; ++key) has_work |= !KEY_DELEGATED(batch, key);
    KEY_TILE(batch, tile, kFirst) = first;
    KEY_TILE(batch, tile, kEnd) = end;
    KEY_TILE(batch, tile, kHasWork) = has_work;
  }
}
)";

constexpr const char* kSpans = R"(
// An exclusive scan over the block's threads, of numbers that are not negative.
template <bool kTakesLargest>
SW_FUNCTION int scan(int value, int& total) {
  __shared__ int partial[kSampleThreads];
  const int thread = threadIdx.x;
  __syncthreads();
  for (int step = 1; step < kSampleThreads; step *= 2) {
    partial[thread] = value;
    __syncthreads();
    const int other = thread >= step ? partial[thread - step] : 0;
    value = kTakesLargest ? most(value, other) : value + other;
    __syncthreads();
  }
  partial[thread] = value;
  __syncthreads();
  total = partial[kSampleThreads - 1];
  return thread > 0 ? partial[thread - 1] : 0;
}

// The adjacent positions that one thread takes between scans.
struct Chunk {
  int first, end;
};
SW_FUNCTION Chunk chunk_of(int positions) {
  const int each = (positions + kSampleThreads - 1) / kSampleThreads, first = threadIdx.x * each;
  return {least(first, positions), least(first + each, positions)};
}

// What KEY_LINK and QUERY_LINK say of a position and the one before it.
enum { kOutside, kOpens, kContinues };

// Lists one sample's runs in RUN, in order.
extern "C" __global__ void __launch_bounds__(kSampleThreads) attention_runs(OPERANDS) {
  const int batch = blockIdx.x;
  for (int key = threadIdx.x; key < kKeys; key += kSampleThreads) {
    const bool continues = key > 0 && READ_KEY_MASK(batch, key - 1) &&
                           READ_KEY_DOCUMENTS(batch, key - 1) == READ_KEY_DOCUMENTS(batch, key);
    KEY_LINK(batch, key) = !READ_KEY_MASK(batch, key) ? kOutside : continues ? kContinues : kOpens;
  }
  __syncthreads();
  const Chunk chunk = chunk_of(kKeys);
  int opened = 0, runs;
  for (int key = chunk.first; key < chunk.end; ++key) opened += KEY_LINK(batch, key) == kOpens;
  opened = scan<false>(opened, runs);
  for (int key = chunk.first; key < chunk.end; ++key) {
    if (KEY_LINK(batch, key) == kOutside) continue;
    if (KEY_LINK(batch, key) == kOpens) RUN(batch, opened++, kFirst) = key;
    if (key + 1 == kKeys || KEY_LINK(batch, key + 1) != kContinues)
      RUN(batch, opened - 1, kEnd) = key + 1;
  }
  if (threadIdx.x == 0) RUN_COUNT(batch) = runs;
}

// Finds one query's SPAN, and whether it is GAPLESS. A mask for each query and key is not read, so
// with one the span is only a bound.
extern "C" __global__ void __launch_bounds__(kTableThreads) attention_spans(OPERANDS) {
  const long long at = (long long)blockIdx.x * kTableThreads + threadIdx.x;
  if (at >= (long long)kBatch * kQueries) return;
  const int batch = at / kQueries, query = at % kQueries;
  const long long start = READ_STARTS(batch, query);
  const int low = most(query + kLowest, start < 0 ? 0 : start > kKeys ? kKeys : start);
  const int high = query + kHighest + 1, runs = RUN_COUNT(batch);
  int first = 0, end = 0, seen = 0;
  for (int run = 0; run < runs && RUN(batch, run, kFirst) < high; ++run) {
    const int from = most(RUN(batch, run, kFirst), low), to = least(RUN(batch, run, kEnd), high);
    if (from >= to || !same_document(OPERAND_NAMES, batch, query, from)) continue;
    if (seen == 0) first = from;
    end = to;
    seen += to - from;
  }
  SPAN(batch, query, kFirst) = first;
  SPAN(batch, query, kEnd) = end;
  GAPLESS(batch, query) = seen > 0 && seen == end - first;
}
)";

constexpr const char* kSequences = R"(
// The columns of SEQUENCE.
enum { kFirstQuery, kEndQuery, kFirstKey, kEndKey };

// Whether a query's span is the one that it would have in the previous query's sequence.
SW_FUNCTION bool continues_sequence(OPERANDS, int batch, int query) {
  if (query == 0 || !GAPLESS(batch, query - 1) || !GAPLESS(batch, query)) return false;
  const int first = SPAN(batch, query, kFirst), first_before = SPAN(batch, query - 1, kFirst);
  const int end = SPAN(batch, query, kEnd), end_before = SPAN(batch, query - 1, kEnd);
  // Under a band, a sequence's first query is at its first key. Padding to the left of that key may
  // see it too, but cannot be in the sequence.
  if (kHasBand && first_before == query) return false;
  return first == most(first_before, query + kLowest) &&
         (end == end_before || (end == end_before + 1 && end == query + kHighest + 1));
}

// The sequences that end in one thread's chunk of queries.
struct Candidates {
  int batch;
  Chunk chunk;
  int opener;    // The last query before the chunk that opens one.
  int shortest;  // Those with fewer queries do not count.
};

// Calls visit(first query, end query, first key, end key) for each.
template <typename Visit>
SW_FUNCTION void each_candidate(OPERANDS, const Candidates& all, Visit visit) {
  const int batch = all.batch;
  int first = all.opener;
  for (int query = all.chunk.first; query < all.chunk.end; ++query) {
    if (QUERY_LINK(batch, query) == kOpens) first = query;
    if (query + 1 < kQueries && QUERY_LINK(batch, query + 1) == kContinues) continue;
    if (query + 1 - first >= all.shortest && (!kHasBand || SPAN(batch, first, kFirst) == first))
      visit(first, query + 1, SPAN(batch, first, kFirst), SPAN(batch, query, kEnd));
  }
}

// cuDNN writes a key's gradients and does not add to them, so no two sequences may share a key.
// This visits the candidates whose keys follow those of all the earlier ones, which end at `taken`.
template <typename Visit>
SW_FUNCTION void each_chosen(OPERANDS, const Candidates& all, int taken, Visit visit) {
  each_candidate(OPERAND_NAMES, all, [&](int first_query, int end_query, int first_key, int end_key) {
    if (first_key >= taken) visit(first_query, end_query, first_key, end_key);
    taken = most(taken, end_key);
  });
}

// Chooses one sample's sequences, and marks their queries and keys as delegated.
extern "C" __global__ void __launch_bounds__(kSampleThreads) attention_sequences(OPERANDS) {
  const int batch = blockIdx.x;
  for (int query = threadIdx.x; query < kQueries; query += kSampleThreads) {
    QUERY_LINK(batch, query) = continues_sequence(OPERAND_NAMES, batch, query) ? kContinues : kOpens;
    DELEGATED(batch, query) = false;
  }
  for (int key = threadIdx.x; key < kKeys; key += kSampleThreads) KEY_DELEGATED(batch, key) = false;
  __syncthreads();
  const Chunk chunk = chunk_of(kQueries);
  int opener = 0, unused;
  for (int query = chunk.first; query < chunk.end; ++query) {
    if (QUERY_LINK(batch, query) == kOpens) opener = query;
  }
  Candidates all = {batch, chunk, scan<true>(opener, unused), 1};
  // If there are too many, the shortest are left out. A lone query always is.
  int count, taken;
  do {
    all.shortest *= 2;
    int own = taken = 0;
    each_candidate(OPERAND_NAMES, all, [&](int, int, int, int end_key) {
      ++own;
      taken = most(taken, end_key);
    });
    scan<false>(own, count);
  } while (count > kSequencesPerSample);
  taken = scan<true>(taken, unused);
  int place = 0;
  each_chosen(OPERAND_NAMES, all, taken, [&](int, int, int, int) { ++place; });
  place = scan<false>(place, count);
  each_chosen(OPERAND_NAMES, all, taken, [&](int first_query, int end_query, int first_key, int end_key) {
    SEQUENCE(batch, place, kFirstQuery) = first_query;
    SEQUENCE(batch, place, kEndQuery) = end_query;
    SEQUENCE(batch, place, kFirstKey) = first_key;
    SEQUENCE(batch, place, kEndKey) = end_key;
    ++place;
  });
  if (threadIdx.x == 0) SEQUENCE_COUNT(batch) = count;
  __syncthreads();
  // A warp marks a sequence.
  const int lane = threadIdx.x % 32;
  for (int k = threadIdx.x / 32; k < count; k += kSampleThreads / 32) {
    const int end_query = SEQUENCE(batch, k, kEndQuery), end_key = SEQUENCE(batch, k, kEndKey);
    for (int query = SEQUENCE(batch, k, kFirstQuery) + lane; query < end_query; query += 32)
      DELEGATED(batch, query) = true;
    for (int key = SEQUENCE(batch, k, kFirstKey) + lane; key < end_key; key += 32)
      KEY_DELEGATED(batch, key) = true;
  }
}

// Writes one entry of cuDNN's LENGTHS and OFFSETS. The sequences of all samples come first, and the
// entries after them are empty and lie at the end of the last. cuDNN is not known to take a batch
// with no tokens, so then it gets the first two, whose results our own kernel overwrites.
extern "C" __global__ void __launch_bounds__(kTableThreads) attention_offsets(OPERANDS) {
  const int entry = blockIdx.x * kTableThreads + threadIdx.x;
  if (entry > kSequences) return;
  int batch = 0, place = -1, before = 0;
  for (int sample = 0; sample < kBatch && before <= entry; ++sample) {
    const int count = SEQUENCE_COUNT(sample);
    if (count == 0) continue;
    batch = sample;
    place = least(entry - before, count - 1);
    before += count;
  }
  int range[4] = {0, 2, 0, 2};
#pragma unroll
  for (int k = 0; k < 4; ++k) range[k] = place < 0 ? range[k] : SEQUENCE(batch, place, k);
  const bool is_used = entry < most(before, 1);
  LENGTHS(0, entry) = is_used ? range[kEndQuery] - range[kFirstQuery] : 0;
  LENGTHS(1, entry) = is_used ? range[kEndKey] - range[kFirstKey] : 0;
  const long long query = (long long)batch * kQueries + (is_used ? range[kFirstQuery] : range[kEndQuery]);
  const long long key = (long long)batch * kKeys + (is_used ? range[kFirstKey] : range[kEndKey]);
  OFFSETS(0, entry) = query * kQueryStride;
  OFFSETS(1, entry) = key * kKeyStride;
  OFFSETS(2, entry) = key * kValueStride;
  OFFSETS(3, entry) = query * kResultStride;
  OFFSETS(4, entry) = query * kHeads;
}
)";

constexpr const char* kDenseBias = R"(
// A whole tile of minus infinity would make cuDNN's running maximum subtract to NaN. A power of two
// stays exact when it is scaled and subtracted from itself.
constexpr float kHidden = -0x1p41f;
// cuDNN's gradient can overflow where rounding has spoiled a log-sum-exp, so it gets no query whose
// whole bias is below this. For the others, twice as much is as good as hidden.
constexpr float kFaint = -0x1p14f;

// A warp writes the DENSE_BIAS of one query, for all heads, and decides whether it is delegated.
extern "C" __global__ void __launch_bounds__(kTableThreads) attention_bias(OPERANDS) {
  const long long row = (long long)blockIdx.x * (kTableThreads / 32) + threadIdx.x / 32;
  if (row >= (long long)kBiasBatch * kQueries) return;
  const int batch = row / kQueries, query = row % kQueries, lane = threadIdx.x % 32;
  int first = kKeys, end = 0;
  bool is_delegated = true;
  for (int head = 0; head < kBiasHeads; ++head) {
    int is_clear = 0;
    for (int key = lane; key < kKeys; key += 32) {
      const float bias = sees(OPERAND_NAMES, batch, head, query, key)
                             ? (float)READ_BIAS(batch, head, query, key) : MINUS_INFINITY;
      DENSE_BIAS(batch, head, query, key) = TO_DENSE_BIAS(bias < 2 * kFaint ? kHidden : bias);
      is_clear |= bias >= kFaint;
      if (bias == MINUS_INFINITY) continue;
      first = least(first, key);
      end = most(end, key + 1);
    }
    for (int mask = 1; mask < 32; mask *= 2) is_clear |= __shfl_xor_sync(~0u, is_clear, mask);
    is_delegated = is_delegated && is_clear;
  }
  for (int mask = 1; mask < 32; mask *= 2) {
    first = least(first, __shfl_xor_sync(~0u, first, mask));
    end = most(end, __shfl_xor_sync(~0u, end, mask));
  }
  // cuDNN still computes the other queries, and must get finite numbers for them.
  for (int head = 0; head < kBiasHeads && !is_delegated; ++head) {
    for (int key = lane; key < kKeys; key += 32) DENSE_BIAS(batch, head, query, key) = 0;
  }
  // One row of the bias may serve all samples.
  for (int sample = batch + lane; sample < (kBiasBatch == 1 ? kBatch : batch + 1); sample += 32) {
    SPAN(sample, query, kFirst) = first;
    SPAN(sample, query, kEnd) = end;
    DELEGATED(sample, query) = is_delegated;
    if (query > 0) continue;
    LENGTHS(0, sample) = kQueries;
    LENGTHS(1, sample) = kKeys;
  }
}
)";

constexpr const char* kStatistics = R"(
// Ragged statistics are [token, head], and the others [batch, head, query].
extern "C" __global__ void __launch_bounds__(kTableThreads) attention_statistics(OPERANDS) {
  const long long at = (long long)blockIdx.x * kTableThreads + threadIdx.x;
  if (at >= kStatistics) return;
  const Index batch = at / kHeads / kQueries;
  const Index head = kIsRagged ? at % kHeads : at / kQueries % kHeads;
  const Index query = kIsRagged ? at / kHeads % kQueries : at % kQueries;
  const bool is_delegated = batch < kBatch && DELEGATED(batch, query);
#ifdef WRITE_LSE
  if (is_delegated) WRITE_LSE(batch, head, query, STATISTICS(at));
#else
  // A huge log-sum-exp makes all of a query's weights 0, so that it adds to no gradient.
  STATISTICS(at) = is_delegated ? READ_LSE(batch, head, query) : 0x1p41f;
#endif
}
)";

std::string table_macro(const std::string& name, const View& table) {
  std::vector<std::string> subscripts;
  std::vector<std::string> terms;
  for (size_t d = 0; d < table.shape.size(); ++d) {
    subscripts.push_back(fmt::format("i{}", d));
    terms.push_back(fmt::format("(long long)(i{}) * {}", d, table.strides[d]));
  }
  return fmt::format("#define {}({}) (({}*)workspace)[{} + {}]\n", name,
                     fmt::join(subscripts, ", "), codegen::c_type(table.dtype), table.offset,
                     fmt::join(terms, " + "));
}

std::string attention_sizes(const Call& call, const AttentionLayout& layout) {
  std::string text = fmt::format(
      "\nconstexpr int kBatch = {}, kQueries = {}, kKeys = {}, kHeads = {}, kKeyHeads = {};\n"
      "constexpr int kLowest = {}, kHighest = {}, kTile = {};\n"
      "constexpr int kSampleThreads = {}, kTableThreads = {};\n",
      layout.batch, layout.queries, layout.keys, layout.heads, call.inputs[1].shape[2],
      layout.band.lowest, layout.band.highest, layout.tile, kSampleThreads, kTableThreads);
  for (const auto& [name, table] : layout.tables) text += table_macro(name, table);
  return text;
}

std::string ragged_sizes(const Call& call, const AttentionLayout& layout) {
  const View& result = layout.is_gradient ? call.inputs[3] : call.outputs[0];
  return fmt::format(
      "constexpr bool kHasBand = {};\nconstexpr int kSequences = {}, kSequencesPerSample = {};\n"
      "constexpr long long kQueryStride = {}, kKeyStride = {}, kValueStride = {}, "
      "kResultStride = {};\n",
      layout.band.has_lowest || layout.band.has_highest, layout.sequences(),
      layout.sequences_per_sample, call.inputs[0].strides[1], call.inputs[1].strides[1],
      call.inputs[2].strides[1], result.strides[1]);
}

}  // namespace

CudaSource attention_tables(const Call& call, const AttentionLayout& layout) {
  CudaSource source{.text = attention_sizes(call, layout) + kMasks};
  const auto for_samples = [&](const char* entry) {
    source.launches.push_back(launch_of(call, entry, layout.batch, kSampleThreads));
  };
  const auto for_threads = [&](const char* entry, int64_t count) {
    source.launches.push_back(
        launch_of(call, entry, blocks_for(count, kTableThreads), kTableThreads));
  };
  if (layout.masking == Masking::kBias) {
    const View& bias = layout.tables.at("DENSE_BIAS");
    source.text += fmt::format(
        "constexpr int kBiasBatch = {}, kBiasHeads = {};\n#define TO_DENSE_BIAS(x) {}(x)\n{}",
        bias.shape[0], bias.shape[1], bias.dtype == DType::kBFloat16 ? "to_bfloat16" : "",
        kDenseBias);
    for_threads("attention_bias", bias.shape[0] * layout.queries * 32);
  } else {
    source.text += kSpans;
    for_samples("attention_runs");
    for_threads("attention_spans", layout.batch * layout.queries);
  }
  if (layout.masking == Masking::kRagged) {
    source.text += ragged_sizes(call, layout) + kSequences;
    for_samples("attention_sequences");
    for_threads("attention_offsets", layout.sequences() + 1);
  }
  for_samples("attention_tiles");
  if (layout.masking != Masking::kNone) {
    source.text += fmt::format(
        "constexpr bool kIsRagged = {};\nconstexpr long long kStatistics = {};\n{}",
        layout.masking == Masking::kRagged, layout.tables.at("STATISTICS").shape[0], kStatistics);
  }
  return source;
}

CudaLaunch attention_statistics_launch(const Call& call, const AttentionLayout& layout) {
  return launch_of(call, "attention_statistics",
                   blocks_for(layout.tables.at("STATISTICS").shape[0], kTableThreads),
                   kTableThreads);
}

}  // namespace shardwright::internal
