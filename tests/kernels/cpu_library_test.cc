// The CPU's library calls against plain loops, on operands large enough for several threads.
#include <gmock/gmock.h>

#include <numeric>
#include <thread>

#include "kernels/devices.h"
#include "tests/kernels/fusion_harness.h"

namespace shardwright::internal {
namespace {

constexpr DType kF32 = DType::kFloat32;
constexpr DType kF64 = DType::kFloat64;

// Random buffers, each with gaps between its view's rows.
struct Buffers {
  View add(DType dtype, const Shape& shape, int64_t gap = 3) {
    Shape whole = shape;
    whole.back() += gap;
    const int buffer = static_cast<int>(contents.size());
    contents[buffer] = random_array({dtype, whole}, buffer);
    return {buffer, dtype, gap, shape, dense_strides(whole)};
  }

  Contents after(const Call& call, int threads, std::vector<int64_t> arguments = {}) const {
    Contents result = contents;
    std::vector<std::byte> workspace;
    Operands operands = operands_in(result, call, workspace);
    operands.arguments = std::move(arguments);
    const Call* pointer = &call;
    make_cpu_device(threads)->prepare({&pointer, 1})[0]->launch(operands);
    return result;
  }

  Contents contents;
};

View transposed(View view) {
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

// Gaps and inputs are compared too, so a stray write shows.
void expect_same_buffers(const Contents& actual, const Contents& expected, double tolerance) {
  for (const auto& [buffer, array] : expected)
    expect_close({actual.at(buffer)}, {array}, tolerance);
}

TEST(CpuLibrary, MatMulInEveryForm) {
  for (int form = 0; form < 16; ++form) {
    SCOPED_TRACE(form);
    const int64_t batch = 1 + form % 3 / 2;
    const DType dtype = form % 3 == 1 ? kF64 : kF32;
    const int64_t m = form % 5 == 0 ? 9 : 131;
    Buffers buffers;
    const auto operand = [&](int64_t rows, int64_t columns, bool by_columns) {
      return by_columns ? transposed(buffers.add(dtype, {batch, columns, rows}))
                        : buffers.add(dtype, {batch, rows, columns});
    };
    Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", (form & 8) != 0}}};
    call.inputs = {operand(m, 17, (form & 1) != 0), operand(17, 19, (form & 2) != 0)};
    if ((form & 4) != 0) call.inputs.push_back(buffers.add(dtype, {19}));
    call.outputs = {operand(m, 19, false)};
    Contents expected = buffers.contents;
    multiply_by_loops(call, expected);
    expect_same_buffers(buffers.after(call, 2), expected, dtype == kF64 ? 1e-13 : 1e-5);
  }
}

Call large_matmul(Buffers& buffers) {
  Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", true}}};
  call.inputs = {buffers.add(kF32, {2, 150, 200}), transposed(buffers.add(kF32, {2, 171, 200})),
                 buffers.add(kF32, {171})};
  call.outputs = {buffers.add(kF32, {2, 150, 171})};
  return call;
}

TEST(CpuLibrary, MatMulTilesCoverTheResultOnAnyNumberOfThreads) {
  Buffers buffers;
  const Call call = large_matmul(buffers);
  const Contents alone = buffers.after(call, 1);
  for (int threads : {2, 3, 8}) expect_same_buffers(buffers.after(call, threads), alone, 1e-5);
}

TEST(CpuLibrary, LongTilesAreSplitAgainWithNoGapOrOverlap) {
  for (const auto& [m, n] : {std::pair(1001, 70), std::pair(70, 1001)}) {
    Buffers buffers;
    Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", true}}};
    call.inputs = {buffers.add(kF32, {1, m, 50}), buffers.add(kF32, {1, 50, n}),
                   buffers.add(kF32, {n})};
    call.outputs = {buffers.add(kF32, {1, m, n})};
    expect_same_buffers(buffers.after(call, 2), buffers.after(call, 1), 1e-5);
  }
}

TEST(CpuLibrary, LongSumsOfASmallResultAreSplitAmongThreads) {
  for (const bool accumulate : {false, true}) {
    Buffers buffers;
    Call call{.kind = CallKind::kMatMul, .attrs = {{"accumulate", accumulate}}};
    call.inputs = {transposed(buffers.add(kF64, {1, 4099, 9})), buffers.add(kF64, {1, 4099, 11}),
                   buffers.add(kF64, {11})};
    call.outputs = {buffers.add(kF64, {1, 9, 11})};
    Contents expected = buffers.contents;
    multiply_by_loops(call, expected);
    expect_same_buffers(buffers.after(call, 3), expected, 1e-13);
  }
}

TEST(CpuLibrary, RanksThatMultiplyAtOnceGetTheSameBits) {
  Buffers buffers;
  const Call call = large_matmul(buffers);
  const Contents expected = buffers.after(call, 2);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < 6; ++rank) {
    ranks.emplace_back([&] {
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(buffers.after(call, 2) == expected);
    });
  }
}

TEST(CpuLibrary, ScatterAddSumsInOrderAndSkipsOtherRanksIds) {
  constexpr int64_t kCount = 300;
  constexpr int64_t kWidth = 500;
  for (const bool accumulate : {false, true}) {
    Buffers buffers;
    Call call{.kind = CallKind("scatter_add"), .attrs = {{"accumulate", accumulate}}};
    call.inputs = {buffers.add(accumulate ? DType::kInt32 : DType::kInt64, {kCount}, 0),
                   buffers.add(accumulate ? DType::kBFloat16 : kF32, {kCount, kWidth}, 0)};
    call.outputs = {buffers.add(kF32, {5, kWidth}, 0)};
    Array expected = accumulate ? buffers.contents[2] : Array(kF32, {5, kWidth});
    for (int64_t i = 0; i < kCount; ++i) {
      const int64_t row = static_cast<int64_t>(buffers.contents[0].get(i)) - 2;
      for (int64_t j = 0; row >= 0 && row < 5 && j < kWidth; ++j) {
        const int64_t at = row * kWidth + j;
        expected.set(at, expected.get(at) + buffers.contents[1].get(i * kWidth + j));
      }
    }
    EXPECT_TRUE(buffers.after(call, 3, {2}).at(2) == expected);
  }
}

TEST(CpuLibrary, CopyFollowsBothViewsStrides) {
  for (const bool by_columns : {false, true}) {
    Buffers buffers;
    const View source = buffers.add(DType::kInt32, {3, 230, 230});
    const View from = by_columns ? transposed(source) : source;
    const View to = buffers.add(DType::kInt32, from.shape, 1);
    Array expected = buffers.contents[1];
    copy_strided(to.shape, 4, &buffers.contents[0].bytes()[4 * from.offset], from.strides,
                 &expected.bytes()[4 * to.offset], to.strides);
    EXPECT_TRUE(buffers.after({CallKind::kCopy, "", {}, {from}, {to}}, 2).at(1) == expected);
  }
}

}  // namespace
}  // namespace shardwright::internal
