#include "kernels/cuda/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/error.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kTile = 2048;  // Keys that one block sorts.
constexpr int64_t kThreads = 256;

// Atomics would add in a different order on each run. So the rows are sorted by (table row, i),
// and one thread adds each run of them in order. A key is that pair, in 32 bits each.
constexpr const char* kScatterAddKernels = R"(
typedef unsigned long long Key;
#define OPERANDS const Id* ids, const Row* rows, Sum* table, Key* keys ARGUMENT

__device__ float widen(unsigned short bfloat16) { return __uint_as_float((unsigned)bfloat16 << 16); }
__device__ float widen(float value) { return value; }
__device__ double widen(double value) { return value; }

// What changes no sum, or no maximum.
__device__ Sum nothing() { return kLargest ? (Sum)__uint_as_float(0xff800000u) : (Sum)-0.0; }
__device__ Sum combine(Sum a, Sum b) { return !kLargest ? a + b : b > a || b != b ? b : a; }

// A thread takes kLanes adjacent columns.
template <typename T>
struct alignas(sizeof(T) * kLanes > 16 ? 16 : sizeof(T) * kLanes) Pack { T lanes[kLanes]; };
constexpr long long kPacks = kWidth / kLanes;

__device__ Pack<Sum> cleared() {
  Pack<Sum> pack;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = kLargest ? nothing() : 0;
  return pack;
}

extern "C" __global__ void clear_table(OPERANDS) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < kHeight * kPacks; i += step) {
    ((Pack<Sum>*)table)[i] = cleared();
  }
}

// A bitonic sort of each tile. Skipped rows and padding get the row kHeight, and so come last.
extern "C" __global__ void __launch_bounds__(kTile / 2) sort_tiles(OPERANDS) {
  __shared__ Key tile[kTile];
  const long long start = blockIdx.x * kTile;
  for (int j = threadIdx.x; j < kTile; j += blockDim.x) {
    const long long i = start + j;
    const Key row = i < kCount ? (Key)ids[i] - (Key)first_row : kHeight;
    tile[j] = (row < kHeight ? row : kHeight) << 32 | i;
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
  for (int j = threadIdx.x; j < kTile; j += blockDim.x) keys[start + j] = tile[j];
}

// Keys are distinct, so each one's place is the number of smaller keys in all the tiles.
extern "C" __global__ void merge_tiles(OPERANDS) {
  const Key key = keys[(long long)blockIdx.x * blockDim.x + threadIdx.x];
  long long place = 0;
#pragma unroll 4
  for (long long start = 0; start < kKeys; start += kTile) {
    int below = 0;
#pragma unroll
    for (int gap = kTile / 2; gap > 0; gap /= 2) {
      if (keys[start + below + gap - 1] < key) below += gap;
    }
    place += below + (keys[start + below] < key);
  }
  keys[kKeys + place] = key;
}

// One block for each sorted key. It has work only where a run begins.
extern "C" __global__ void add_runs(OPERANDS) {
  const Key* sorted = keys + kKeys;
  const long long start = blockIdx.x;
  const Key row = sorted[start] >> 32;
  if (row == kHeight || (start > 0 && sorted[start - 1] >> 32 == row)) return;
  const long long step = (long long)gridDim.y * blockDim.x;
  for (long long column = blockIdx.y * blockDim.x + threadIdx.x; column < kPacks; column += step) {
    Pack<Sum>* const total = (Pack<Sum>*)table + row * kPacks + column;
    Pack<Sum> sum = kAccumulate ? *total : cleared();
    // A frequent token's run is long, so several of its loads are kept in flight.
    const int kAhead = 8;
    for (long long next = start, found = kAhead; found == kAhead; next += kAhead) {
      Pack<Row> ahead[kAhead];
      found = 0;
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        const Key key = next + j < kCount ? sorted[next + j] : ~0ull;
        if (key >> 32 != row) continue;
        ahead[j] = ((const Pack<Row>*)rows)[(key & 0xffffffff) * kPacks + column];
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
    *total = sum;
  }
}
)";

int64_t blocks_for(int64_t items, int64_t per_block) { return (items + per_block - 1) / per_block; }

int64_t padded_keys(const Call& call) { return blocks_for(call.inputs[0].shape[0], kTile) * kTile; }

CudaLaunch launch_of(std::string entry, int64_t blocks, int64_t threads, int64_t blocks_y = 1) {
  return {std::move(entry),
          {static_cast<uint32_t>(blocks), static_cast<uint32_t>(blocks_y), 1},
          {static_cast<uint32_t>(threads), 1, 1}};
}

CudaSource scatter_add_source(const Call& call) {
  const int64_t count = call.inputs[0].shape[0];
  const int64_t height = call.outputs[0].shape[0];
  const int64_t width = call.outputs[0].shape[1];
  if (std::max(count, height) > std::numeric_limits<int32_t>::max()) {
    throw ValueError(
        fmt::format("{}: a scatter-add on CUDA takes under 2^31 ids and table rows, not {} and {}",
                    call.name, count, height));
  }
  const bool accumulate = has_flag(call, "accumulate");
  const int64_t lanes = std::gcd(std::gcd(16 / size_of(call.inputs[1].dtype), width),
                                 std::gcd(call.inputs[1].offset, call.outputs[0].offset));
  const int64_t packs = width / lanes;
  CudaSource source;
  source.text = fmt::format(
      "typedef {} Id;\ntypedef {} Sum;\ntypedef {} Row;\nconstexpr bool kAccumulate = {}, kLargest "
      "= {};\n"
      "constexpr long long kCount = {}, kHeight = {}, kWidth = {}, kTile = {}, kKeys = "
      "{};\nconstexpr int kLanes = {};\n"
      "#define ARGUMENT{}\n{}",
      call.inputs[0].dtype == DType::kInt32 ? "int" : "long long",
      call.outputs[0].dtype == DType::kFloat32 ? "float" : "double",
      call.inputs[1].dtype == DType::kBFloat16 ? "unsigned short" : "Sum", accumulate,
      has_flag(call, "largest"), count, height, width, kTile, padded_keys(call), lanes,
      call.arguments.empty() ? "\nconstexpr long long first_row = 0;" : " , long long first_row",
      kScatterAddKernels);
  if (!accumulate) {
    const int64_t blocks = std::min<int64_t>(blocks_for(height * packs, 4 * kThreads), 1 << 16);
    source.launches.push_back(launch_of("clear_table", blocks, kThreads));
  }
  source.launches.push_back(launch_of("sort_tiles", padded_keys(call) / kTile, kTile / 2));
  source.launches.push_back(launch_of("merge_tiles", padded_keys(call) / kThreads, kThreads));
  const int64_t threads = std::min(kThreads, blocks_for(packs, 32) * 32);
  source.launches.push_back(
      launch_of("add_runs", count, threads, std::min<int64_t>(blocks_for(packs, threads), 16)));
  return source;
}

// The same copy as a tensor expression, which the pointwise schedule then runs.
Call as_generated(Call copy) {
  copy.kind = CallKind::kGenerated;
  copy.body.extents = copy.outputs[0].shape;
  TermList at;
  for (int index = 0; index < copy.body.extents.size(); ++index) {
    copy.body.terms.push_back({.code = Code::kIndex, .integer = index});
    at.push_back(index);
  }
  copy.body.terms.push_back({.code = Code::kLoad, .type = copy.outputs[0].dtype, .args = at});
  copy.body.stores = {{.at = at, .value = static_cast<int>(at.size())}};
  return copy;
}

}  // namespace

bool has_cuda_source(const Call& call) {
  return call.kind == CallKind::kGenerated || call.kind == CallKind::kCopy ||
         call.kind == CallKind::kScatterAdd;
}

CudaSource cuda_source(const Call& call) {
  if (call.kind == CallKind::kScatterAdd) return scatter_add_source(call);
  return call.kind == CallKind::kCopy ? generate_cuda(as_generated(call)) : generate_cuda(call);
}

std::vector<CudaSource> cuda_ways(const Call& call) {
  // A smaller call would be timed from the cache. One with no input draws first weights.
  constexpr int64_t kWorthTiming = int64_t{64} << 20;
  if (call.kind != CallKind::kGenerated || call.inputs.empty() || memory_bytes(call) < kWorthTiming)
    return {cuda_source(call)};
  return generate_cuda_ways(call);
}

int64_t cuda_scratch_bytes(const Call& call) {
  return call.kind == CallKind::kScatterAdd ? 2 * padded_keys(call) * size_of(DType::kInt64) : 0;
}

}  // namespace shardwright::internal
