#include "kernels/cuda/handwritten/tiles.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/emit/c_text.h"
#include "kernels/emit/cuda_prelude.h"

namespace shardwright::internal {
namespace {

constexpr const char* kTiles = R"(
// A block is a square of kSide by kSide threads. It takes kStep terms of each sum at a time.
constexpr int kSide = 16, kStep = 16;

// Contraction is off, so a fused multiply-add has to be asked for.
SW_FUNCTION float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
SW_FUNCTION double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// The padding spreads a column over the banks of shared memory, and keeps the rows aligned.
struct alignas(16) Staging {
  Sum left[kStep][kTallestTile + 4];
  Sum right[kStep][kWidestTile + 4];
};

// Sets to[k][x] = load(x, first + k), or 0 from `end` on. Adjacent threads take adjacent k if
// AlongDepth, and adjacent x if not, so that their loads coalesce.
template <int Size, bool AlongDepth, int Room, typename Load>
SW_FUNCTION void stage(Sum (&to)[kStep][Room], Index first, Index end, Load load) {
#pragma unroll
  for (int turn = 0; turn < Size * kStep / (kSide * kSide); ++turn) {
    const int element = turn * kSide * kSide + threadIdx.x;
    const int k = AlongDepth ? element % kStep : element / Size;
    const int x = AlongDepth ? element / kStep : element % Size;
    to[k][x] = first + k < end ? load(x, first + k) : (Sum)0;
  }
}

// Where a thread's i-th row or column lies in a tile. Up to four are adjacent, for one wide load.
template <int Count>
SW_FUNCTION int place_in_tile(int thread, int i) {
  constexpr int kAdjacent = Count < 4 ? Count : 4;
  return (i / kAdjacent * kSide + thread) * kAdjacent + i % kAdjacent;
}

// A matrix in the registers of a block. The threads that share a row are half of one warp.
template <int Rows, int Columns>
struct Tile {
  static constexpr int kOwnRows = Rows / kSide, kOwnColumns = Columns / kSide;
  Sum own[kOwnRows][kOwnColumns] = {};

  SW_FUNCTION int row(int i) { return place_in_tile<kOwnRows>(threadIdx.x / kSide, i); }
  SW_FUNCTION int column(int j) { return place_in_tile<kOwnColumns>(threadIdx.x % kSide, j); }

  // Calls visit(i, j) for each element that this thread owns.
  template <typename Visit>
  SW_FUNCTION void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) visit(i, j);
    }
  }

  // Adds left(row, k) * right(column, k) for each k in [begin, end). The whole block must call it.
  // It begins with a barrier, and calls neither function after its last one.
  template <bool LeftAlongDepth, bool RightAlongDepth, typename Left, typename Right>
  __device__ __forceinline__ void add_product(Staging& staging, Index begin, Index end, Left left,
                                              Right right) {
#pragma unroll 1
    for (Index first = begin; first < end; first += kStep) {
      __syncthreads();
      stage<Rows, LeftAlongDepth>(staging.left, first, end, left);
      stage<Columns, RightAlongDepth>(staging.right, first, end, right);
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < kStep; ++k) {
        Sum a[kOwnRows], b[kOwnColumns];
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) a[i] = staging.left[k][row(i)];
#pragma unroll
        for (int j = 0; j < kOwnColumns; ++j) b[j] = staging.right[k][column(j)];
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
          for (int j = 0; j < kOwnColumns; ++j) own[i][j] = multiply_add(a[i], b[j], own[i][j]);
        }
      }
    }
  }
};
)";

// The prelude's function that converts "from" or "to" a 16-bit float, or nothing for a wider one.
std::string conversion(std::string_view direction, DType dtype) {
  if (!is_half(dtype)) return "";
  return fmt::format("{}_{}", direction, dtype == DType::kBFloat16 ? "bfloat16" : "float16");
}

std::string accessors(const std::string& name, const std::string& pointer, const View& view,
                      bool is_output) {
  std::vector<std::string> subscripts;
  std::vector<std::string> terms;
  for (size_t d = 0; d < view.shape.size(); ++d) {
    subscripts.push_back(fmt::format("i{}", d));
    terms.push_back(fmt::format("(Index)(i{}) * {}", d, view.shape[d] == 1 ? 0 : view.strides[d]));
  }
  const std::string element = fmt::format("{}[{}]", pointer, fmt::join(terms, " + "));
  std::string text = fmt::format("#define READ_{}({}) {}({})\n", name, fmt::join(subscripts, ", "),
                                 conversion("from", view.dtype), element);
  if (is_output) {
    text += fmt::format("#define WRITE_{}({}, value) {} = {}(value)\n", name,
                        fmt::join(subscripts, ", "), element, conversion("to", view.dtype));
  }
  return text;
}

}  // namespace

int64_t tile_for(int64_t extent) { return std::min(kUsualTile, blocks_for(extent, 16) * 16); }

DType sum_type(const Call& call) { return widen(call.outputs[0].dtype); }

std::string tile_prelude(const Call& call, const std::vector<std::string>& names,
                         int64_t widest_tile) {
  std::string parameters;
  std::string pointers;
  std::string macros;
  int64_t largest = 0;
  auto name = names.begin();
  for (const bool is_output : {false, true}) {
    const std::vector<View>& views = is_output ? call.outputs : call.inputs;
    for (size_t k = 0; k < views.size(); ++k) {
      View view = views[k];
      view.offset = 0;
      const std::string pointer = fmt::format("{}{}", is_output ? "out" : "in", k);
      parameters += fmt::format("{}{}* {}, ", is_output ? "" : "const ",
                                codegen::c_type(view.dtype), pointer);
      pointers += pointer + ", ";
      macros += accessors(*name++, pointer, view, is_output);
      largest = std::max({largest, element_count(view.shape), reach(view) / size_of(view.dtype)});
    }
  }
  // Half of an int's range leaves room for a tile's overhang and a convolution's padding.
  constexpr int64_t kNarrowIndices = int64_t{1} << 30;
  return fmt::format(
      "{}typedef {} Sum;\ntypedef {} Index;\nconstexpr int kTallestTile = {}, kWidestTile = {};\n"
      "#define OPERANDS {}Sum* workspace\n#define OPERAND_NAMES {}workspace\n{}{}",
      codegen::cuda_prelude(/*quick_math=*/false), codegen::c_type(sum_type(call)),
      largest < kNarrowIndices ? "int" : "long long", kUsualTile, widest_tile, parameters, pointers,
      macros, kTiles);
}

}  // namespace shardwright::internal
