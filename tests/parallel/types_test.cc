// Every element type in plans: across ranks and micro-batches, as ids, and under each precision.
#include "core/base/promotion.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using enum DType;
using internal::PlanAccess;
using ::testing::Each;
using ::testing::ElementsAre;

constexpr std::array kIntegers = {kUInt8, kInt8, kUInt16, kInt16, kUInt32, kInt32, kUInt64, kInt64};

TEST(Types, ExtremesCrossRanksAndMicroBatches) {
  for (const DType dtype : kIntegers) {
    SCOPED_TRACE(to_string(dtype));
    const uint64_t high = internal::highest_of(dtype);
    const auto low = static_cast<uint64_t>(internal::lowest_of(dtype));
    const Array feed =
        Array::of<uint64_t>({4, 3}, {1, low, high, high, low, high, low, low, high, 2, low, high});
    const Graph graph;
    const Tensor x = graph.input("x", {4, 3}, dtype);
    const Plan spread = plan({x.max({0}), x.min({0})}, {.devices = 2, .num_micro_batches = 2});
    const FirstStep step(spread, {{"x", feed.cast(dtype)}});
    EXPECT_EQ(step.output(0), Array::of<uint64_t>({3}, {high, low, high}).cast(dtype));
    EXPECT_EQ(step.output(1), Array::of<uint64_t>({3}, {low, low, high}).cast(dtype));

    // NCCL could not reduce 16-bit integers.
    ASSERT_FALSE(PlanAccess::get(spread).data->transfers.empty());
    for (const internal::Transfer& transfer : PlanAccess::get(spread).data->transfers) {
      EXPECT_TRUE(transfer.from.partial.empty() || size_of(transfer.dtype) != 2);
    }
  }
}

TEST(Types, ACutIntegerProductWraps) {
  for (const DType dtype : kIntegers) {
    const Graph graph;
    const Tensor y = ops::MatMul().shard({{1, 2}, {2, 1}})(graph.input("a", {1, 4}, dtype),
                                                           graph.input("b", {4, 2}, dtype));
    const Arrays feeds = {{"a", Array(dtype, {1, 4}, {120, 121, 122, 123})},
                          {"b", Array(dtype, {4, 2}, {127, 1, 127, 2, 127, 3, 127, 4})}};
    EXPECT_EQ(FirstStep(plan(y, {.devices = 2}), feeds).output(),
              Array::of<int64_t>({1, 2}, {61722, 1220}).cast(dtype))
        << to_string(dtype);
  }
}

TEST(Types, IdsMayHaveAnyIntegerType) {
  for (const DType dtype : kIntegers) {
    SCOPED_TRACE(to_string(dtype));
    const Graph graph;
    const Tensor rows = ops::Gather().shard({{2, 1}, {1}})(
        graph.parameter("table", counting({4, 1}, 10)), graph.input("ids", {3}, dtype));
    const FirstStep step(plan({rows.sum(), rows}, {.optimizer = optim::SGD{}, .devices = 2}),
                         {{"ids", Array(dtype, {3}, {3, 0, 3})}});
    EXPECT_THAT(step.output(1).values(), ElementsAre(13, 10, 13));
    EXPECT_THAT(step.gradients.at("table").values(), ElementsAre(1, 0, 0, 2));
  }
}

TEST(Types, Float16IsRoundedAfterEachOpUnlessThePlanIsInFloat64) {
  const Graph graph;
  const Tensor x = graph.input("x", {2}, kFloat16);
  const Tensor y = x + 2048 - 2048;
  const Arrays feeds = {{"x", Array(kFloat16, {2}, {1, 3})}};
  for (const Precision precision : {Precision::kFp32, Precision::kBf16Mixed}) {
    EXPECT_EQ(FirstStep(plan(y, {.precision = precision}), feeds).output(),
              Array(kFloat16, {2}, {0, 4}));
  }
  EXPECT_EQ(FirstStep(plan(y, {.precision = Precision::kFp64}), feeds).output(),
            Array(kFloat64, {2}, {1, 3}));
}

// In float16, 2048 + 1 is 2048.
TEST(Types, Float16SumsAreNotRoundedOnTheWay) {
  const Graph graph;
  const Tensor x = graph.input("x", {8, 1}, kFloat16);
  const Tensor w = graph.parameter("w", Array(kFloat32, {1, 1}, {1}));
  const Tensor loss = ops::matmul(x, w.astype(kFloat16)).sum();
  const FirstStep step(
      plan(loss, {.optimizer = optim::SGD{}, .devices = 2, .num_micro_batches = 4}),
      {{"x", Array(kFloat16, {8, 1}, {2048, 1, 1, 1, 1, 1, 1, 0})}});
  EXPECT_EQ(step.output(), Array(kFloat16, {}, {2054}));
  EXPECT_EQ(step.gradients.at("w"), Array(kFloat32, {1, 1}, {2054}));
}

TEST(Types, Uint64MeetsASignedTypeOnlyInAComparison) {
  const Graph graph;
  const Tensor a = graph.input("a", {2}, kUInt64);
  const Tensor b = graph.input("b", {2}, kInt64);
  EXPECT_THAT([&] { a + b; }, refuses<TypeError>("types_test.cc:", "Add", "uint64", "astype"));
  const Arrays feeds = {{"a", Array::of<uint64_t>({2}, {UINT64_MAX, uint64_t{1} << 63})},
                        {"b", Array::of<int64_t>({2}, {-1, INT64_MAX})}};
  EXPECT_THAT(FirstStep(plan(a > b), feeds).output().values(), Each(1));
}

TEST(Types, TheCheckRefusesALibraryCallInATypeThatTheLibraryLacks) {
  const Graph graph;
  const Plan sound = plan(ops::matmul(graph.input("a", {4, 4}), graph.input("b", {4, 4})));
  for (const DType dtype : {kInt32, kFloat16}) {
    internal::PlanData data = *PlanAccess::get(sound).data;
    for (internal::Call& call : data.stages[0].programs[0].calls) {
      for (internal::View& view : call.inputs) view.dtype = dtype;
    }
    EXPECT_THAT([&] { check_plan(data); }, refuses<PlanError>("its types do not fit"));
  }
}

}  // namespace
}  // namespace shardwright::testing
