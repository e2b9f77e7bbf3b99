// A tiled matmul, and a convolution as an implicit GEMM: the same kernel, which gathers its
// operands' elements as it loads them.
//
// Each block makes one tile of the result. Where the tiles are too few to fill a GPU and the sums
// are long, as in a weight's gradient, the sums are split among blocks (split-K), and a second
// launch adds the parts in order.
#include <fmt/format.h>

#include <algorithm>

#include "core/ops/convolution_sizes.h"
#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/cuda/handwritten/tiles.h"

namespace shardwright::internal {
namespace {

// Splitting stops at this many blocks, whose float64 tiles are 16 MiB.
constexpr int64_t kEnoughBlocks = 512;
constexpr int64_t kShortestPart = 256;

constexpr const char* kGemmKernels = R"(
constexpr Index kResults = kBatch * kRows * kColumns;

extern "C" __global__ void __launch_bounds__(kSide * kSide) tiled_matmul(OPERANDS) {
  __shared__ Staging staging;
  constexpr Index kAcross = (kColumns + kTileColumns - 1) / kTileColumns;
  constexpr Index kDown = (kRows + kTileRows - 1) / kTileRows;
  const Index block = blockIdx.x;
  const Index first_column = block % kAcross * kTileColumns;
  const Index first_row = block / kAcross % kDown * kTileRows;
  const Index batch = block / (kAcross * kDown) % kBatch;
  const Index part = block / (kAcross * kDown * kBatch);
  const Index begin = part * kPartDepth;
  Tile<kTileRows, kTileColumns> tile;
  tile.add_product<kLeftAlongDepth, kRightAlongDepth>(
      staging, begin, begin + kPartDepth < kDepth ? begin + kPartDepth : kDepth,
      [&](int x, Index k) -> Sum {
        const Index row = first_row + x;
        return row < kRows ? LEFT : 0;
      },
      [&](int x, Index k) -> Sum {
        const Index column = first_column + x;
        return column < kColumns ? RIGHT : 0;
      });
  tile.each([&](int i, int j) {
    const Index row = first_row + tile.row(i), column = first_column + tile.column(j);
    if (row >= kRows || column >= kColumns) return;
    const Sum sum = tile.own[i][j];
    if constexpr (kParts == 1) {
      STORE;
    } else {
      workspace[part * kResults + (batch * kRows + row) * kColumns + column] = sum;
    }
  });
}
)";

constexpr const char* kAddParts = R"(
extern "C" __global__ void add_parts(OPERANDS) {
  const Index at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= kResults) return;
  Sum sum = 0;
  for (int part = 0; part < kParts; ++part) sum += workspace[part * kResults + at];
  const Index batch = at / (kRows * kColumns), row = at / kColumns % kRows, column = at % kColumns;
  STORE;
}
)";

// The strings are CUDA expressions of `batch`, `row`, `column`, `k` and `sum`.
struct Gemm {
  std::vector<std::string> names;  // See tile_prelude.
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  std::string left;
  std::string right;
  std::string store;
  // Whether an operand's elements lie closer together along k than along its other index.
  bool left_along_depth = true;
  bool right_along_depth = false;
};

Handwritten source_of(const Call& call, const Gemm& gemm) {
  const int64_t tile_rows = tile_for(gemm.rows);
  const int64_t tile_columns = tile_for(gemm.columns);
  const int64_t tiles =
      gemm.batch * blocks_for(gemm.rows, tile_rows) * blocks_for(gemm.columns, tile_columns);
  const int64_t most_parts =
      std::max<int64_t>(std::min(kEnoughBlocks / tiles, gemm.depth / kShortestPart), 1);
  const int64_t part_depth = blocks_for(gemm.depth, 16 * most_parts) * 16;
  const int64_t parts = blocks_for(gemm.depth, part_depth);
  Handwritten made;
  made.source.text = fmt::format(
      "{}\nconstexpr Index kBatch = {}, kRows = {}, kColumns = {}, kDepth = {}, kPartDepth = {};\n"
      "constexpr int kTileRows = {}, kTileColumns = {}, kParts = {};\n"
      "constexpr bool kLeftAlongDepth = {}, kRightAlongDepth = {};\n"
      "#define LEFT ({})\n#define RIGHT ({})\n#define STORE {}\n{}",
      tile_prelude(call, gemm.names, tile_columns), gemm.batch, gemm.rows, gemm.columns, gemm.depth,
      part_depth, tile_rows, tile_columns, parts, gemm.left_along_depth, gemm.right_along_depth,
      gemm.left, gemm.right, gemm.store, kGemmKernels);
  made.source.launches = {launch_of(call, "tiled_matmul", tiles * parts, kTileThreads)};
  if (parts == 1) return made;
  const int64_t results = gemm.batch * gemm.rows * gemm.columns;
  made.source.text += kAddParts;
  made.source.launches.push_back(
      launch_of(call, "add_parts", blocks_for(results, kTileThreads), kTileThreads));
  made.workspace_bytes = parts * results * size_of(sum_type(call));
  return made;
}

// A flat index over [count, spatial...], as the expressions of its subscripts.
struct Unravelled {
  Unravelled(const std::string& index, int64_t count, const Shape& sizes)
      : extent(count * element_count(sizes)),
        leading(fmt::format("{} / {}", index, element_count(sizes))) {
    const Shape strides = dense_strides(sizes);
    for (size_t d = 0; d < sizes.size(); ++d)
      spatial.push_back(fmt::format("{} / {} % {}", index, strides[d], sizes[d]));
  }

  // The subscripts of a tensor whose first two are given, and whose others are these.
  std::string after(const std::string& first, const std::string& second) const {
    return fmt::format("{}, {}, {}", first, second, fmt::join(spatial, ", "));
  }

  int64_t extent;
  std::string leading;
  std::vector<std::string> spatial;
};

// The GEMM's batch is the convolution's groups.
std::string in_group(int64_t per_group, const std::string& index) {
  return fmt::format("batch * {} + {}", per_group, index);
}

// The element of x that a tap of the window meets at a place of y, or 0 in the padding.
std::string x_under(const Convolution& c, const Unravelled& place, const Unravelled& tap) {
  std::vector<std::string> at;
  std::vector<std::string> inside;
  for (size_t d = 0; d < c.stride.size(); ++d) {
    at.push_back(fmt::format("{} * {} + {} * {} - {}", place.spatial[d], c.stride[d],
                             tap.spatial[d], c.dilation[d], c.padding[d]));
    inside.push_back(fmt::format("{0} >= 0 && {0} < {1}", at[d], c.shapes[Convolution::kX][d + 2]));
  }
  return fmt::format("{} ? READ_X({}, {}, {}) : 0", fmt::join(inside, " && "), place.leading,
                     in_group(c.channels(), tap.leading), fmt::join(at, ", "));
}

// The element of y whose window meets a place of x with this tap, or 0 if there is none.
std::string y_over(const Convolution& c, const Unravelled& place, const Unravelled& tap) {
  std::vector<std::string> at;
  std::vector<std::string> inside;
  for (size_t d = 0; d < c.stride.size(); ++d) {
    const std::string corner = fmt::format("({} + {} - {} * {})", place.spatial[d], c.padding[d],
                                           tap.spatial[d], c.dilation[d]);
    at.push_back(fmt::format("{} / {}", corner, c.stride[d]));
    inside.push_back(fmt::format("{0} >= 0 && {0} % {1} == 0 && {2} < {3}", corner, c.stride[d],
                                 at[d], c.shapes[Convolution::kY][d + 2]));
  }
  return fmt::format("{} ? READ_Y({}, {}, {}) : 0", fmt::join(inside, " && "), place.leading,
                     in_group(c.outputs(), tap.leading), fmt::join(at, ", "));
}

Handwritten handwritten_matmul(const Call& call) {
  const Shape& result = call.outputs[0].shape;
  const bool has_bias = call.inputs.size() == 3;
  return source_of(
      call, {.names = has_bias ? std::vector<std::string>{"A", "B", "BIAS", "C"}
                               : std::vector<std::string>{"A", "B", "C"},
             .batch = result[0],
             .rows = result[1],
             .columns = result[2],
             .depth = call.inputs[0].shape[2],
             .left = "READ_A(batch, row, k)",
             .right = "READ_B(batch, k, column)",
             .store = fmt::format(
                 "WRITE_C(batch, row, column, sum{}{})", has_bias ? " + READ_BIAS(column)" : "",
                 has_flag(call, "accumulate") ? " + READ_C(batch, row, column)" : ""),
             .left_along_depth = call.inputs[0].strides[2] == 1,
             .right_along_depth = call.inputs[1].strides[2] != 1});
}

// The rows are channels, so that the columns are what lies together in the result.
Handwritten handwritten_convolution(const Call& call) {
  using enum Convolution::Part;
  const Convolution c(call);
  Gemm gemm{.batch = c.groups(), .rows = c.wanted == kX ? c.channels() : c.outputs()};
  for (const Convolution::Part part : c.order)
    gemm.names.emplace_back(std::array{"X", "W", "Y"}[part]);
  // A weight's gradient sums over the places, and the other two over the taps.
  const Unravelled place(c.wanted == kW ? "k" : "column", c.batch(),
                         c.spatial(c.wanted == kX ? kX : kY));
  const Unravelled tap(c.wanted == kW ? "column" : "k", c.wanted == kX ? c.outputs() : c.channels(),
                       c.spatial(kW));
  gemm.columns = (c.wanted == kW ? tap : place).extent;
  gemm.depth = (c.wanted == kW ? place : tap).extent;
  gemm.right = c.wanted == kX ? y_over(c, place, tap) : x_under(c, place, tap);
  gemm.right_along_depth = c.wanted == kW;
  const std::string channel = in_group(gemm.rows, "row");
  const std::string at_place = place.after(place.leading, channel);
  const std::string at_tap = c.wanted == kX ? tap.after(in_group(c.outputs(), tap.leading), "row")
                                            : tap.after(channel, tap.leading);
  gemm.left = c.wanted == kW ? "READ_Y(" + at_place + ")" : "READ_W(" + at_tap + ")";
  gemm.store = fmt::format("WRITE_{}({}, sum)", gemm.names[2], c.wanted == kW ? at_tap : at_place);
  return source_of(call, gemm);
}

}  // namespace

// Each has a workspace of at most 16 MiB.
HandwrittenEntry matmul_fallback() {
  return {CallKind::kMatMul, handwritten_matmul, /*is_fallback=*/true};
}
HandwrittenEntry convolution_fallback() {
  return {CallKind("convolve"), handwritten_convolution, /*is_fallback=*/true};
}

}  // namespace shardwright::internal
