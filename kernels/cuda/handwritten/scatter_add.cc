// Scatter-add, which is an embedding's gradient, as a sort and a segmented sum. Atomics would add
// in a different order on each run.
//
// Each id becomes a key: its table row in the high 32 bits, and its position in the low ones. A
// merge sort brings the keys of one row together as a run, in the order of their positions. A run
// is summed in pieces of 256 keys, in parallel, and then the pieces are added in order. For 600
// equal ids, the result is (table + row 0 + ... + row 255) + (rows 256 to 511) + (rows 512 to 599).
//
// Many ids are taken in chunks, one after another. That bounds the workspace and the depth of the
// sort, so the time grows only in proportion to the ids.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "core/base/error.h"
#include "kernels/cuda/handwritten/handwritten.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kLargestTile = 2048;  // Keys that one block sorts.
constexpr int64_t kSmallestTile = 64;   // A warp's.
constexpr int64_t kPiece = 256;
constexpr int64_t kThreads = 256;

constexpr const char* kScatterAddKernels = R"(
typedef unsigned long long Key;

// A thread takes kLanes adjacent columns.
template <typename T>
struct alignas(sizeof(T) * kLanes > 16 ? 16 : sizeof(T) * kLanes) Pack { T lanes[kLanes]; };
constexpr long long kPacks = kWidth / kLanes;

// The partial sums follow it.
struct alignas(16) Workspace {
  long long chunk;     // The number of the one under way, if there are several.
  Key keys[2][kKeys];  // Each pass of the merge reads one half and writes the other.
};
#define OPERANDS const Id* ids, const Row* rows, Sum* table, Workspace* work ARGUMENT

__device__ float widen(unsigned short bfloat16) { return __uint_as_float((unsigned)bfloat16 << 16); }
__device__ float widen(float value) { return value; }
__device__ double widen(double value) { return value; }

__device__ Sum combine(Sum a, Sum b) { return !kLargest ? a + b : b > a || b != b ? b : a; }

// Sums start from `zero`, and maxima from minus infinity.
__device__ Pack<Sum> cleared(Sum zero) {
  Pack<Sum> pack;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane)
    pack.lanes[lane] = kLargest ? (Sum)__uint_as_float(0xff800000u) : zero;
  return pack;
}

__device__ long long thread_number() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ long long first_id(const Workspace* work) {
  return kCount > kChunk ? work->chunk * kChunk : 0;
}

// The first place in [low, high) whose key is not below `key`, or `high`.
__device__ int lower_bound(const Key* keys, int low, int high, Key key) {
  while (low < high) {
    const int middle = (low + high) / 2;
    if (keys[middle] < key) low = middle + 1; else high = middle;
  }
  return low;
}

// Merges each two sorted stretches of `length` keys. Keys are distinct, so each one moves past as
// many of the other stretch's keys as are smaller.
__device__ void merge(const Key* from, Key* to, int length) {
  const int at = thread_number();
  const int pair = at / (2 * length) * (2 * length);
  const int other = at < pair + length ? pair + length : pair;
  const int end = other + length < kKeys ? other + length : kKeys;
  to[pair + at % length + lower_bound(from, other, end, from[at]) - other] = from[at];
}

// The table row of the key at a place in the sorted order.
__device__ Key row_at(const Workspace* work, int place) {
  return place < kKeys ? work->keys[kSortedHalf][place] >> 32 : kHeight;
}

// Pieces that do not begin a run start at least kPiece places apart, so each has a slot of its own.
__device__ Pack<Sum>* partial_sum(Workspace* work, int place, long long column) {
  return (Pack<Sum>*)(work + 1) + (place / kPiece - 1) * kPacks + column;
}

// Adds find(0), find(1) and so on, up to the first that is null, with several loads in flight.
template <typename T, typename Find>
__device__ __forceinline__ void add_all(Pack<Sum>& sum, Find find) {
  constexpr int kAhead = 8;
  for (int next = 0, found = kAhead; found == kAhead; next += kAhead) {
    Pack<T> ahead[kAhead];
    found = 0;
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const Pack<T>* const pack = find(next + j);
      if (pack == nullptr) continue;
      ahead[j] = *pack;
      found = j + 1;
    }
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      if (j == found) break;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        sum.lanes[lane] = combine(sum.lanes[lane], widen(ahead[j].lanes[lane]));
    }
  }
}

// Adds the rows of the piece that starts at `place`.
__device__ __forceinline__ void add_piece(Pack<Sum>& sum, const Row* rows, const Workspace* work,
                                          int place, long long column) {
  const Key row = row_at(work, place);
  const Pack<Row>* const packs = (const Pack<Row>*)rows + first_id(work) * kPacks + column;
  add_all<Row>(sum, [&](int j) {
    return j < kPiece && row_at(work, place + j) == row
               ? packs + (work->keys[kSortedHalf][place + j] & 0xffffffff) * kPacks
               : nullptr;
  });
}

extern "C" __global__ void first_chunk(OPERANDS) { work->chunk = 0; }
extern "C" __global__ void next_chunk(OPERANDS) { ++work->chunk; }

extern "C" __global__ void clear_table(OPERANDS) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = thread_number(); i < kHeight * kPacks; i += step)
    ((Pack<Sum>*)table)[i] = cleared(0);
}

// A bitonic sort of each tile. Skipped rows and padding get the row kHeight, and so come last.
extern "C" __global__ void __launch_bounds__(kTile / 2) sort_tiles(OPERANDS) {
  __shared__ Key tile[kTile];
  const int start = blockIdx.x * kTile;
  for (int j = threadIdx.x; j < kTile; j += blockDim.x) {
    const long long i = first_id(work) + start + j;
    const Key row = start + j < kChunk && i < kCount ? (Key)ids[i] - (Key)first_row : kHeight;
    tile[j] = (row < kHeight ? row : kHeight) << 32 | (start + j);
  }
  for (int size = 2; size <= kTile; size *= 2) {
    for (int gap = size / 2; gap > 0; gap /= 2) {
      __syncthreads();
      const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const Key a = tile[low];
      const Key b = tile[low + gap];
      if ((a > b) == ((low & size) == 0)) {
        tile[low] = b;
        tile[low + gap] = a;
      }
    }
  }
  __syncthreads();
  for (int j = threadIdx.x; j < kTile; j += blockDim.x) work->keys[0][start + j] = tile[j];
}

// A thread for each column of each slot. The piece of a slot, if it has one, belongs to the run
// that crosses the slot's first place.
extern "C" __global__ void sum_pieces(OPERANDS) {
  if (thread_number() >= kSlots * kPacks) return;
  const int crossed = (thread_number() / kPacks + 1) * kPiece;
  const Key row = row_at(work, crossed);
  if (row == kHeight || row_at(work, crossed - 1) != row) return;
  const int start = lower_bound(work->keys[kSortedHalf], 0, crossed, row << 32);
  const int place = crossed + start % kPiece;
  if (row_at(work, place) != row) return;
  const long long column = thread_number() % kPacks;
  Pack<Sum> sum = cleared(-0.0);
  add_piece(sum, rows, work, place, column);
  *partial_sum(work, place, column) = sum;
}

// A thread for each column of each sorted key. It has work only where a run begins.
extern "C" __global__ void add_runs(OPERANDS) {
  const int start = thread_number() / kPacks;
  const Key row = row_at(work, start);
  if (row == kHeight || (start > 0 && row_at(work, start - 1) == row)) return;
  const long long column = thread_number() % kPacks;
  Pack<Sum>* const total = (Pack<Sum>*)table + row * kPacks + column;
  Pack<Sum> sum = kAccumulate || kCount > kChunk ? *total : cleared(0);
  add_piece(sum, rows, work, start, column);
  if (row_at(work, start + kPiece) == row) {
    add_all<Sum>(sum, [&](int j) {
      const int place = start + (j + 1) * kPiece;
      return row_at(work, place) == row ? partial_sum(work, place, column) : nullptr;
    });
  }
  *total = sum;
}
)";

struct Sizes {
  Sizes(const Call& call, ScatterLimits limits)
      : count(call.inputs[0].shape[0]),
        height(call.outputs[0].shape[0]),
        width(call.outputs[0].shape[1]),
        row_bytes(width * size_of(call.outputs[0].dtype)),
        lanes(std::gcd(std::gcd(16 / size_of(call.inputs[1].dtype), width),
                       std::gcd(call.inputs[1].offset, call.outputs[0].offset))),
        chunks(blocks_for(
            count, std::min(limits.ids, (limits.partial_sum_bytes / row_bytes + 1) * kPiece))),
        chunk(blocks_for(count, chunks)),
        tile(std::clamp(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(chunk))),
                        kSmallestTile, kLargestTile)),
        keys(blocks_for(chunk, tile) * tile),
        slots((chunk - 1) / kPiece) {
    while (tile << merges < keys) ++merges;
  }

  int64_t count;
  int64_t height;
  int64_t width;
  int64_t row_bytes;  // Of the table.
  int64_t lanes;
  int64_t chunks;
  int64_t chunk;  // The ids in each but perhaps the last.
  int64_t tile;
  int64_t keys;   // A chunk's, padded to whole tiles.
  int64_t slots;  // For partial sums.
  int merges = 0;
};

std::string text_of(const Call& call, const Sizes& sizes) {
  std::string text = fmt::format(
      "typedef {} Id;\ntypedef {} Sum;\ntypedef {} Row;\n"
      "constexpr bool kAccumulate = {}, kLargest = {};\n"
      "constexpr long long kCount = {}, kHeight = {}, kWidth = {};\n"
      "constexpr int kLanes = {}, kChunk = {}, kTile = {}, kKeys = {};\n"
      "constexpr int kPiece = {}, kSlots = {}, kSortedHalf = {};\n"
      "#define ARGUMENT{}\n{}",
      call.inputs[0].dtype == DType::kInt32 ? "int" : "long long",
      call.outputs[0].dtype == DType::kFloat32 ? "float" : "double",
      call.inputs[1].dtype == DType::kBFloat16 ? "unsigned short" : "Sum",
      has_flag(call, "accumulate"), has_flag(call, "largest"), sizes.count, sizes.height,
      sizes.width, sizes.lanes, sizes.chunk, sizes.tile, sizes.keys, kPiece, sizes.slots,
      sizes.merges % 2,
      call.arguments.empty() ? "\nconstexpr long long first_row = 0;" : " , long long first_row",
      kScatterAddKernels);
  for (int pass = 0; pass < sizes.merges; ++pass) {
    text += fmt::format(
        "\nextern \"C\" __global__ void merge_{}(OPERANDS) {{\n"
        "  merge(work->keys[{}], work->keys[{}], {});\n}}\n",
        pass, pass % 2, 1 - pass % 2, sizes.tile << pass);
  }
  return text;
}

}  // namespace

Handwritten handwritten_scatter_add(const Call& call, ScatterLimits limits) {
  const Sizes sizes(call, limits);
  if (sizes.height > std::numeric_limits<int32_t>::max()) {
    throw ValueError(fmt::format("{}: a scatter-add on CUDA takes under 2^31 table rows, not {}",
                                 call.name, sizes.height));
  }
  CudaSource source{text_of(call, sizes), {}};
  const auto launch = [&](std::string entry, int64_t items, int64_t threads = kThreads) {
    source.launches.push_back(
        launch_of(call, std::move(entry), blocks_for(items, threads), threads));
  };
  const int64_t packs = sizes.width / sizes.lanes;
  if (!has_flag(call, "accumulate"))
    launch("clear_table", std::min(blocks_for(sizes.height * packs, 4), kThreads << 16));
  for (int64_t chunk = 0; chunk < sizes.chunks; ++chunk) {
    if (sizes.chunks > 1) launch(chunk == 0 ? "first_chunk" : "next_chunk", 1, 1);
    launch("sort_tiles", sizes.keys / 2, sizes.tile / 2);
    for (int pass = 0; pass < sizes.merges; ++pass)
      launch(fmt::format("merge_{}", pass), sizes.keys);
    if (sizes.slots > 0) launch("sum_pieces", sizes.slots * packs);
    launch("add_runs", sizes.chunk * packs);
  }
  // The Workspace struct is two halves of keys after the chunk's number, padded to 16 bytes.
  return {std::move(source), 16 * (sizes.keys + 1) + sizes.slots * sizes.row_bytes};
}

HandwrittenEntry scatter_add_kernel() {
  return {CallKind("scatter_add"), [](const Call& call) { return handwritten_scatter_add(call); }};
}

}  // namespace shardwright::internal
