// The scatter-add's sort and segmented sum, against the CPU's kernel and against arithmetic.
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "core/base/error.h"
#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/cuda/source.h"
#include "tests/cuda/emulator.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/library_calls.h"

namespace shardwright::internal {
namespace {

using enum DType;

// run_call's argument, which is the table's first row.
constexpr int64_t kFirstRow = 3;

// Small whole numbers, whose sums are exact in any order.
Contents whole_contents(const Call& call, const std::function<int64_t(int64_t)>& id_at) {
  Contents contents = random_contents(call);
  for (int64_t i = 0; i < contents[0].size(); ++i)
    contents[0].set(i, static_cast<double>(id_at(i)));
  for (const int buffer : {1, 2}) {
    Array& numbers = contents[buffer];
    for (int64_t i = 0; i < numbers.size(); ++i) numbers.set(i, std::round(8 * numbers.get(i)));
  }
  return contents;
}

// Three ids in four are one of two, as with padding. Some of the rest are outside the table.
int64_t skewed_id(int64_t i) { return i % 4 == 3 ? i * 7919 % 120 : 5 + i % 2; }

Call with_largest(Call call) {
  call.attrs["largest"] = true;
  return call;
}

// Arrays hold minus infinity here, so they are compared as bits.
void expect_same_table(const Contents& actual, const Call& call, const Contents& start) {
  EXPECT_TRUE(actual.at(2) == run_call(Runner::kReference, call, start).at(2)) << describe(call);
}

class ScatterAdd : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, ScatterAdd, ::testing::Values(Runner::kEmulator, Runner::kGpu),
                         runner_name);

// No id comes over 256 times, so the sums have the CPU's order.
TEST_P(ScatterAdd, ShortRunsHaveTheBitsOfTheCpu) {
  for (const Call& call : scatter_adds())
    expect_like_reference(GetParam(), call, random_contents(call), 0);
}

TEST_P(ScatterAdd, SkipsFarIdsWhoseLowBitsNameARow) {
  const Call call = scatter_adds()[2];
  const std::array<int64_t, 4> ids = {9, 9, (int64_t{1} << 32) + 9, 9 - (int64_t{1} << 32)};
  expect_like_reference(GetParam(), call,
                        whole_contents(call, [&](int64_t i) { return ids[i % ids.size()]; }), 0);
}

TEST_P(ScatterAdd, SumsLongRunsInTheDocumentedOrder) {
  // The runs end before, at and after the edges of pieces, and start at many offsets from them.
  const std::vector<int64_t> lengths = {256, 1, 257, 255, 512, 513, 3, 767, 2600, 300};
  std::vector<int64_t> ids;
  for (int64_t turn = 0; turn < std::ranges::max(lengths); ++turn) {
    for (int64_t row = 0; row < std::ssize(lengths); ++row) {
      if (turn < lengths[row]) ids.push_back(row);
    }
  }
  constexpr int64_t kWidth = 12;
  const Call call = scatter_add(kInt32, kFloat32, {std::ssize(ids), 11, kWidth}, true, false);
  Contents start = random_contents(call);
  for (int64_t i = 0; i < std::ssize(ids); ++i) start[0].set(i, static_cast<double>(ids[i]));
  Array expected = start[2];
  for (int64_t at = 0; at < expected.size(); ++at) {
    std::vector<float> pieces = {static_cast<float>(expected.get(at))};
    for (int64_t i = 0, seen = 0; i < std::ssize(ids); ++i) {
      if (ids[i] != at / kWidth) continue;
      pieces.resize(seen++ / 256 + 1);
      pieces.back() += static_cast<float>(start[1].get(i * kWidth + at % kWidth));
    }
    expected.set(at, std::accumulate(pieces.begin(), pieces.end(), 0.0F));
  }
  EXPECT_TRUE(run_call(GetParam(), call, start).at(2) == expected);
}

TEST_P(ScatterAdd, OfOneRepeatedId) {
  const Call call = scatter_add(kInt32, kBFloat16, {8192, 4, 16}, false, true);
  expect_like_reference(GetParam(), call,
                        whole_contents(call, [](int64_t) { return kFirstRow + 3; }), 0);
}

TEST_P(ScatterAdd, TheLargestOfALongRunMayBeNegativeOrNan) {
  const Call call = with_largest(scatter_add(kInt64, kFloat32, {3000, 200, 2}, false, true));
  Contents start = whole_contents(call, skewed_id);
  for (int64_t i = 0; i < start[1].size(); ++i) start[1].set(i, -1.0 - (i * 7919 + 1) % 6007);
  start[1].set(2 * 2000, NAN);
  const Contents actual = run_call(GetParam(), call, start);
  const Array expected = run_call(Runner::kReference, call, start).at(2);
  EXPECT_TRUE(std::ranges::equal(actual.at(2).bytes(), expected.bytes()));
  EXPECT_TRUE(std::isnan(expected.get(2 * (skewed_id(2000) - kFirstRow))));
  EXPECT_EQ(expected.get(expected.size() - 1), -INFINITY);
}

class ManyIds : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, ManyIds, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(ManyIds, TakeSeveralChunks) {
  const Call call = scatter_add(kInt64, kFloat32, {1'100'001, 100, 1}, false, true);
  expect_like_reference(GetParam(), call, whole_contents(call, skewed_id), 0);
}

TEST(ScatterAddOnCuda, AddsChunkAfterChunk) {
  if (!can_emulate()) GTEST_SKIP() << "no C++ compiler";
  const std::unique_ptr<Device> device = make_device(Runner::kEmulator);
  const auto check = [&](const Call& call, ScatterLimits limits, int chunks) {
    const CudaSource source = handwritten_scatter_add(call, limits).source;
    EXPECT_EQ(std::ranges::count(source.launches, "add_runs", &CudaLaunch::entry), chunks);
    const Contents start = whole_contents(call, skewed_id);
    expect_same_table(run_kernel(*device, *emulate(call, source), call, start), call, start);
  };
  check(scatter_add(kInt32, kBFloat16, {7001, 100, 8}, false, true), {.ids = 2500}, 3);
  check(scatter_add(kInt64, kFloat64, {3001, 100, 3}, true, true), {.partial_sum_bytes = 48}, 4);
  check(with_largest(scatter_add(kInt64, kFloat32, {700, 200, 1}, false, false)),
        {.partial_sum_bytes = 0}, 3);
}

TEST(ScatterAddOnCuda, ScratchIsBoundedAndLaunchesGrowLinearly) {
  const auto call_of = [](int64_t ids, int64_t width) {
    return scatter_add(kInt64, kFloat32, {ids, 50'000, width}, true, false);
  };
  for (const int64_t ids : {1, 300, 1 << 20, 1 << 26}) {
    for (const int64_t width : {1, 4096, 1 << 23})
      EXPECT_LE(cuda_scratch_bytes(call_of(std::min(ids, (int64_t{1} << 38) / width), width)),
                32 << 20);
  }
  // Eight times the ids take eight times as many launches, of the same sizes.
  const std::vector<CudaLaunch> few = cuda_source(call_of(1 << 21, 1)).launches;
  const std::vector<CudaLaunch> many = cuda_source(call_of(1 << 24, 1)).launches;
  EXPECT_EQ(many.size(), 8 * few.size());
  EXPECT_EQ(std::set(many.begin(), many.end()), std::set(few.begin(), few.end()));
}

TEST(ScatterAddOnCuda, RefusesATableThatItsKeysCannotNumber) {
  Call call = scatter_adds()[0];
  call.outputs[0].shape[0] = int64_t{1} << 31;
  EXPECT_THROW(cuda_source(call), ValueError);
}

}  // namespace
}  // namespace shardwright::internal
