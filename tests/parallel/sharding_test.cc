// What a strategy means: the slices that ranks hold, the collectives between them, and refusals.
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Groups = std::vector<std::vector<int>>;

Shape shape_on(const Plan& plan, const Tensor& tensor, int rank) {
  return internal::shape_of(plan.boxes(tensor, rank).at(0));
}

std::vector<std::string> kinds_in(const Plan& plan, std::string_view phase = "forward") {
  std::vector<std::string> kinds;
  for (const CollectiveInfo& collective : plan.collectives(phase)) kinds.push_back(collective.kind);
  return kinds;
}

struct Product {
  explicit Product(const Strategy& in, const Strategy& out = {})
      : y(ops::MatMul().shard(in, out).set_prim_instance_name("up")(x, w)) {}

  Plan on(int devices) const { return plan(y, {.devices = devices}); }

  Graph graph;
  Tensor x = graph.input("x", {128, 32});
  Tensor w = graph.parameter("w", {32, 64}, init::normal(1));
  Tensor y;
};

TEST(Sharding, RanksFillTheDeviceMatrixRowMajor) {
  const Product product({{2, 1}, {1, 4}});
  const Plan spread = product.on(8);
  for (int64_t rank = 0; rank < 8; ++rank) {
    EXPECT_THAT(spread.boxes(product.x, rank),
                ElementsAre(Box{{rank / 4 * 64, rank / 4 * 64 + 64}, {0, 32}}));
    EXPECT_THAT(spread.boxes(product.w, rank),
                ElementsAre(Box{{0, 32}, {rank % 4 * 16, rank % 4 * 16 + 16}}));
  }
  EXPECT_THAT(kinds_in(spread), IsEmpty());
}

TEST(Sharding, ACutContractionEndsInAnAllReduce) {
  const Product product({{2, 2}, {2, 2}});
  const Plan spread = product.on(8);
  EXPECT_EQ(shape_on(spread, product.x, 5), (Shape{64, 16}));
  EXPECT_EQ(shape_on(spread, product.w, 5), (Shape{16, 32}));
  EXPECT_EQ(shape_on(spread, product.y, 5), (Shape{64, 32}));
  ASSERT_THAT(kinds_in(spread), ElementsAre("all_reduce"));
  EXPECT_EQ(spread.collectives("forward")[0].groups, (Groups{{0, 2}, {1, 3}, {4, 6}, {5, 7}}));
}

TEST(Sharding, AnOutStrategyAsksForAReduceScatter) {
  const Product product({{2, 2}, {2, 2}}, {{4, 2}});
  const Plan spread = product.on(8);
  EXPECT_THAT(kinds_in(spread), ElementsAre("reduce_scatter"));
  EXPECT_EQ(shape_on(spread, product.y, 0), (Shape{32, 32}));
}

TEST(Sharding, SpareDevicesRepeatTheWorkBesideTheirNeighbours) {
  const Product product({{2, 2}, {2, 1}});
  const Plan spread = product.on(8);
  for (int rank = 0; rank < 8; rank += 2)
    EXPECT_EQ(spread.boxes(product.x, rank), spread.boxes(product.x, rank + 1));
  EXPECT_EQ(spread.collectives("forward").at(0).groups, (Groups{{0, 2}, {1, 3}, {4, 6}, {5, 7}}));
  EXPECT_THAT(spread.to_string(), HasSubstr("uses 4 of 8 devices"));
}

TEST(Sharding, RowsFeedColumnsThroughOneAllGather) {
  const Product product({{4, 1}, {1, 1}});
  const Tensor v = product.graph.parameter("v", {64, 8}, init::normal(1));
  const Plan spread = plan(ops::MatMul().shard({{1, 1}, {1, 4}})(product.y, v), {.devices = 4});
  EXPECT_THAT(kinds_in(spread), ElementsAre("all_gather"));
}

TEST(Sharding, RowsBecomeColumnsByOneAllToAll) {
  const Graph graph;
  const Tensor rows = ops::ReLU().shard({{16, 1}})(graph.input("x", {512, 1024}));
  const Tensor columns = ops::ReLU().shard({{1, 16}})(rows);
  const Plan spread = plan(columns, {.devices = 16});
  EXPECT_THAT(kinds_in(spread), ElementsAre("all_to_all"));
  EXPECT_EQ(shape_on(spread, rows, 3), (Shape{32, 1024}));
  EXPECT_EQ(shape_on(spread, columns, 3), (Shape{512, 64}));
}

TEST(Sharding, ACutTableIsAMaskedLookUpAndOneAllReduce) {
  const Graph graph;
  const Tensor table = graph.parameter("table", {64, 64}, init::normal(1));
  const Tensor ids = graph.input("ids", {1, 64}, DType::kInt32);
  const Plan spread =
      plan(ops::Gather().shard({{8, 1}, {1, 1}}, {{1, 1, 1}})(table, ids), {.devices = 8});
  EXPECT_EQ(shape_on(spread, table, 7), (Shape{8, 64}));
  EXPECT_THAT(kinds_in(spread), ElementsAre("all_reduce"));
}

TEST(Sharding, NamedAxesCutInTheOrderGiven) {
  const Layout layout({2, -1, 2}, {"dp", "sp", "mp"});
  const Graph graph;
  const Tensor w = graph.parameter("w", {2, 4}, init::ones());
  w.primitive().shard({layout({"mp", {"sp", "dp"}})});
  const Plan spread = plan(ops::relu(w), {.devices = 8});
  const Groups holders = {{0, 4, 2, 6}, {1, 5, 3, 7}};
  for (int64_t row = 0; row < 2; ++row) {
    for (int64_t column = 0; column < 4; ++column) {
      EXPECT_THAT(spread.boxes(w, holders[row][column]),
                  ElementsAre(Box{{row, row + 1}, {column, column + 1}}));
    }
  }

  const Product product({layout({"dp", "sp"}), layout({"sp", "mp"})},
                        {layout({{"dp", "sp"}, "mp"})});
  EXPECT_THAT(kinds_in(product.on(8)), ElementsAre("reduce_scatter"));
  EXPECT_EQ(shape_on(product.on(8), product.y, 0), (Shape{32, 32}));
}

TEST(Sharding, UnevenBlocksStartAtTheCeiling) {
  const Graph graph;
  const Tensor x = graph.input("x", {10});
  const Plan spread = plan(ops::relu(x), {.devices = 4});
  const Shape starts = {0, 3, 5, 8, 10};
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_THAT(spread.boxes(x, rank), ElementsAre(Box{{starts[rank], starts[rank + 1]}}));
  EXPECT_THAT(spread.to_string(), HasSubstr("batch-parallel"));
}

TEST(Sharding, OneMarkSpreadsBothWays) {
  const Graph graph;
  const Tensor x = graph.input("x", {8, 4});
  const Tensor first = graph.parameter("first", {4, 12}, init::ones());
  const Tensor second = graph.parameter("second", {12, 4}, init::ones());
  const Tensor y = ops::matmul(ops::GeLU().shard({{2, 3}})(ops::matmul(x, first)), second);
  const Plan spread = plan(y.sum(), {.optimizer = optim::SGD{}, .devices = 6});
  EXPECT_EQ(shape_on(spread, x, 0), (Shape{4, 4}));
  EXPECT_EQ(shape_on(spread, first, 0), (Shape{4, 4}));
  EXPECT_EQ(shape_on(spread, second, 0), (Shape{4, 4}));
  // The product and the loss; then each weight's gradient over the two halves of the batch.
  EXPECT_THAT(kinds_in(spread), ElementsAre("all_reduce", "all_reduce"));
  EXPECT_THAT(kinds_in(spread, "backward"), ElementsAre("all_reduce", "all_reduce"));
}

TEST(Sharding, MarksAreReadWhenPlanningAndNotAfter) {
  const Product product({{2, 1}, {1, 1}});
  const Plan before = product.on(2);
  product.graph.primitives("u?").at(0).shard({{1, 1}, {1, 2}});
  EXPECT_EQ(shape_on(before, product.w, 0), (Shape{32, 64}));
  EXPECT_EQ(shape_on(product.on(2), product.w, 0), (Shape{32, 32}));
}

TEST(Sharding, OtherModesIgnoreMarksWithOneWarning) {
  const Product product({{1, 1}, {1, 4}});
  const Plan batch = plan(product.y, {.devices = 4, .mode = Mode::kDataParallel});
  EXPECT_EQ(shape_on(batch, product.y, 0), (Shape{32, 64}));
  EXPECT_THAT(batch.warnings(), ElementsAre(HasSubstr("ignores")));
  EXPECT_EQ(plan(product.y, {.devices = 4, .mode = Mode::kStandAlone}).devices(), 1);
}

TEST(Sharding, RefusesImpossibleStrategiesWithWhatWouldWork) {
  const auto planning = [](const Strategy& strategy) {
    return [strategy] { Product(strategy).on(8); };
  };
  EXPECT_THAT(planning({{2, 4}, {2, 1}}),
              refuses<PlanError>("sharding_test.cc:", "MatMul \"up\"",
                                 "the contracted dimension 4 ways in input 0 and 2 ways in input 1",
                                 "((2, 4), (4, 1))"));
  EXPECT_THAT(planning({{2, 1, 1}, {1, 1}}),
              refuses<PlanError>("3 entries for the 2 dimensions", "((1, 1), (1, 1))"));
  EXPECT_THAT(planning({{2, 1}}), refuses<PlanError>("1 tuple(s) for 2 input(s)"));
  EXPECT_THAT(planning({{4, 1}, {1, 4}}), refuses<PlanError>("needs 16 devices", "has 8"));
  EXPECT_THAT(planning({{3, 1}, {1, 1}}), refuses<PlanError>("needs 3 devices", "must divide 8"));
  const Layout layout({2, 4}, {"dp", "tp"});
  EXPECT_THAT(planning({layout({"dp", "None"}), layout({"None", "dp"})}),
              refuses<PlanError>("also shards another index"));
  EXPECT_THAT(planning({layout({"dp", "None"}), {1, 1}}),
              refuses<PlanError>("mixes counts and named axes"));

  const Graph graph;
  const Tensor part = ops::Narrow(1, 0, 2).shard({{1, 2}})(graph.input("x", {4, 4}));
  EXPECT_THAT([&] { plan(part, {.devices = 2}); },
              refuses<PlanError>("dimension 1 of input 0", "whole"));
}

TEST(Sharding, RefusesBadMarksAtTheCall) {
  EXPECT_THAT([] { ops::MatMul().shard({{0, 1}, {1, 1}}); }, refuses<ValueError>("at least 1"));
  EXPECT_THAT(
      [] {
        ops::MatMul().shard({}, {{2, 1}});
      },
      refuses<ValueError>("needs an in_strategy"));
  EXPECT_THAT([] { ops::MatMul().set_stage(-1); }, refuses<ValueError>("count from 0"));
  EXPECT_THAT([] { Layout({2, 2}, {"a", "b"})({"a", "a"}); }, refuses<ValueError>("named twice"));
  EXPECT_THAT([] { Layout({2, 2}, {"a", "b"})({"c"}); }, refuses<ValueError>("no axis \"c\""));
  EXPECT_THAT([] { Layout({-1, -1}, {"a", "b"}); }, refuses<ValueError>("one may be -1"));
}

}  // namespace
}  // namespace shardwright::testing
