// Building graphs: types, names, printed passes, and what a mistake is told.
#include "core/op/rule.h"
#include "core/passes/passes.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::TensorAccess;
using ::testing::ElementsAre;
using ::testing::SizeIs;

TEST(Graph, NumbersTakeTheTypeBesideThem) {
  const Graph graph;
  const Tensor ints = graph.input("ints", {2}, DType::kInt32);
  EXPECT_EQ((ints + 1).dtype(), DType::kInt32);
  EXPECT_THROW(ints + (int64_t{1} << 40), ValueError);
  EXPECT_EQ((ints * 0.5).dtype(), DType::kFloat32);
  EXPECT_EQ((ints / ints).dtype(), DType::kFloat32);
  EXPECT_EQ((ints < 1).sum().dtype(), DType::kInt64);
  EXPECT_EQ((2 * graph.input("narrow", {2}, DType::kBFloat16)).dtype(), DType::kBFloat16);
}

TEST(Graph, ScopesPrefixNamesThatPatternsFind) {
  const Graph graph;
  Tensor x = graph.input("x", {2});
  for (const char* block : {"blocks.0", "blocks.1"}) {
    const Graph::Scope scope(graph, block);
    x = ops::Exp().set_prim_instance_name("act")(ops::relu(x));
  }
  EXPECT_EQ(x.name(), "blocks.1.act");
  EXPECT_THAT(graph.primitives("blocks.*.act"), SizeIs(2));
  EXPECT_THAT(graph.primitives("blocks.0.*"), SizeIs(2));
  EXPECT_EQ(ops::exp(x).name(), "Exp_5");
}

TEST(Graph, AMistakeNamesTheOpTheLineAndTheRule) {
  const Graph graph;
  const Tensor x = graph.input("x", {2, 3});
  const Tensor y = graph.input("y", {4});
  const std::string here = "graph_test.cc:" + std::to_string(__LINE__ + 1) + ": Add";
  EXPECT_THAT([&] { x + y; }, refuses<ValueError>(here, "[2, 3] and [4] do not broadcast"));
  EXPECT_THAT([&] { ops::matmul(x, y); },
              refuses<ValueError>("graph_test.cc:", "3 in input 0 and 4"));
  EXPECT_THAT([&] { x.reshape({4, -1}); }, refuses<ValueError>("graph_test.cc:", "do not fill"));
  EXPECT_THAT([&] { x.sum({2}); }, refuses<ValueError>("axis 2"));
  EXPECT_THAT([&] { x.transpose({0, 0}); }, refuses<ValueError>("once"));
  EXPECT_THAT([&] { ops::embedding(y, x); }, refuses<TypeError>("must be integers"));
  EXPECT_THAT([&] { ops::layer_norm(x, y, y); }, refuses<ValueError>("LayerNorm", "[4]"));
  EXPECT_THAT([&] { ops::dropout(x, 1.5); }, refuses<ValueError>("from 0 to 1"));
  EXPECT_THAT([&] { ops::MatMul()(x); }, refuses<TypeError>("(a, b)"));
  EXPECT_THAT([&] { x + Graph().input("x", {1}); }, refuses<ValueError>("different graphs"));
  EXPECT_THAT([&] { x + Tensor(); }, refuses<ValueError>("empty"));
  EXPECT_THAT([&] { graph.input("x", {1}); }, refuses<ValueError>("already has"));
  EXPECT_THAT([&] { graph.input("z", {0}); }, refuses<ValueError>("at least 1"));
  EXPECT_THAT([&] { graph.input("z", {1 << 30, 1 << 30}); }, refuses<ValueError>("limit"));
  EXPECT_THAT([&] { plan(x, {.optimizer = optim::SGD{}}); }, refuses<PlanError>("one float"));
  EXPECT_THAT([&] { plan(x.sum(), {.optimizer = optim::SGD{}}); },
              refuses<PlanError>("no trainable parameter"));
}

TEST(Graph, BadFeedsAndSettingsAreRefused) {
  const Graph graph;
  const Tensor loss = ops::embedding(graph.input("ids", {2}, DType::kInt32),
                                     graph.parameter("table", {3, 1}, init::ones()))
                          .sum();
  const auto feeding = [&](const Arrays& feeds) { return [=] { FirstStep(plan(loss), feeds); }; };
  EXPECT_THAT(feeding({}), refuses<ValueError>("\"ids\"", "needs a feed of int32[2]"));
  EXPECT_THAT(feeding({{"ids", Array(DType::kInt32, {3})}}), refuses<ValueError>("[3]", "[2]"));
  EXPECT_THAT(feeding({{"ids", filled({2}, 0)}}), refuses<TypeError>("float64"));
  EXPECT_THAT(feeding({{"ids", Array(DType::kInt64, {2}, {0, 3})}}),
              refuses<ValueError>("is 3", "0 to 2"));
  EXPECT_THAT([&] { plan(loss, {.optimizer = optim::SGD{-1}}); },
              refuses<ValueError>("learning rate"));
  EXPECT_THAT(
      [&] {
        plan(loss, {.optimizer = optim::AdamW{.betas = {0.9, 1}}});
      },
      refuses<ValueError>("betas"));
  EXPECT_THAT([&] { plan(loss, {.devices = 0}); }, refuses<ValueError>("devices"));
}

TEST(Passes, MixedPrecisionNarrowsProductsAndSumsWeightGradientsWide) {
  const Graph graph;
  const Tensor x = graph.input("x", {2, 3});
  const Tensor loss = ops::matmul(x, graph.parameter("w", {3, 4}, init::ones())).sum();
  const internal::Rewritten mixed = apply_precision(*TensorAccess::ir(loss), Precision::kBf16Mixed);
  EXPECT_EQ(describe(*mixed.ir),
            "%0: float32[2, 3] = Input()\n"
            "%1: float32[3, 4] = Parameter()\n"
            "%2: bfloat16[2, 3] = Cast(%0)\n"
            "%3: bfloat16[3, 4] = Cast(%1)\n"
            "%4: bfloat16[2, 4] = MatMul(%2, %3)\n"
            "%5: float32[2, 4] = Cast(%4)\n"
            "%6: float32[] = ReduceSum(%5)\n");
  differentiate(mixed.ir, 6);
  EXPECT_THAT(describe(*mixed.ir), ::testing::HasSubstr("float32[3, 4] = Product(%2, "));
}

// For each dimension of the first input, the product of its indices that can be sharded.
Shape shardable_part(const Tensor& result) {
  const internal::Ir& ir = *TensorAccess::ir(result);
  const internal::Rule rule = rule_of(ir, ir.producer(TensorAccess::value(result)));
  Shape sizes;
  for (const std::vector<int>& indices : rule.inputs[0]) {
    sizes.push_back(1);
    for (int index : indices)
      sizes.back() *= rule.indices[index].shardable ? rule.indices[index].extent : 1;
  }
  return sizes;
}

TEST(Rules, DeriveFromBodies) {
  const Tensor x = Graph().input("x", {6, 4});
  EXPECT_THAT(shardable_part(x.sum({0})), ElementsAre(6, 4));
  EXPECT_THAT(shardable_part(ops::narrow(x, 1, 1, 2)), ElementsAre(6, 1));
  EXPECT_THAT(shardable_part(ops::concat({x, x}, 0)), ElementsAre(1, 4));
  EXPECT_THAT(shardable_part(x.reshape({2, 12})), ElementsAre(6, 4));
  EXPECT_THAT(shardable_part(x.reshape({4, 6})), ElementsAre(2, 1));
}

TEST(Forward, TurnsDropoutOffAndNeedsOnlyTheInputsThatItReads) {
  const Graph graph;
  const Tensor x = graph.input("x", {5});
  graph.input("unused", {1});
  EXPECT_THAT(forward({ops::dropout(x) + 1}, {{"x", counting({5})}},
                      {.devices = 2, .device = DeviceKind::kCpu})[0]
                  .values(),
              ElementsAre(1, 2, 3, 4, 5));
}

TEST(Training, FrozenAndUnusedParametersStayAsTheyAre) {
  const Graph graph;
  const Tensor frozen = graph.parameter("frozen", filled({2}, 3), false);
  graph.parameter("unused", filled({1}, 7));
  FirstStep step(
      plan((frozen * graph.parameter("w", filled({2}, 1))).sum(), {.optimizer = optim::SGD{0.5}}),
      {});
  EXPECT_THAT(step.gradients, SizeIs(1));
  EXPECT_EQ(
      step.job.read(internal::PortKind::kParameter),
      (Arrays{{"frozen", filled({2}, 3)}, {"unused", filled({1}, 7)}, {"w", filled({2}, -0.5)}}));
}

}  // namespace
}  // namespace shardwright::testing
