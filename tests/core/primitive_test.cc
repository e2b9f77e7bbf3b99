// A primitive's attributes and names, and finding things in a graph.
#include <cmath>

#include "core/base/location.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;

std::vector<double> values_of(const Tensor& y, const Arrays& feeds = {}) {
  return FirstStep(plan(y), feeds).output().values();
}

auto near(const std::vector<double>& expected) { return Pointwise(DoubleNear(1e-12), expected); }

std::vector<std::string> names_of(const std::vector<Tensor>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const Tensor& tensor : tensors) names.push_back(tensor.name());
  return names;
}

TEST(Attributes, ReachTheKernelBeforeAndAfterTheCall) {
  const Tensor x = Graph().constant(Array(DType::kFloat64, {2, 2}, {0, std::log(3), 0, 0}));
  const std::vector<double> by_row = {0.25, 0.75, 0.5, 0.5};
  const std::vector<double> by_column = {0.5, 0.75, 0.5, 0.25};
  EXPECT_THAT(values_of(ops::Softmax().add_prim_attr("axis", 0)(x)), near(by_column));

  const Primitive softmax = ops::Softmax();
  const Tensor y = softmax(x);
  const Plan earlier = plan(y);
  softmax.add_prim_attr("axis", 0);
  EXPECT_THAT(values_of(y), near(by_column));
  EXPECT_THAT(FirstStep(earlier, {}).output().values(), near(by_row));
  softmax.del_prim_attr("axis");
  EXPECT_THAT(values_of(y), near(by_row));
  EXPECT_THAT(values_of(ops::Softmax(0).del_prim_attr("axis")(x)), near(by_row));
}

TEST(Attributes, TakeAnIntegerForAFloat) {
  const Graph graph;
  const Tensor y = ops::layer_norm(graph.constant(Array(DType::kFloat64, {2}, {-1, 1})),
                                   graph.constant(filled({2}, 1)), graph.constant(filled({2}, 0)));
  y.primitive().add_prim_attr("eps", 3);
  EXPECT_THAT(values_of(y), near({-0.5, 0.5}));
  EXPECT_EQ(y.primitive().attrs().at("eps"), Attr(3.0));
}

TEST(Attributes, ReachTheGradient) {
  const Graph graph;
  const Tensor y =
      ops::matmul(graph.constant(counting({1, 2}, 1)), graph.parameter("w", counting({2, 2}, 1)));
  y.primitive().add_prim_attr("transpose_b", true);
  const FirstStep step(plan({y.sum(), y}, {.optimizer = optim::SGD{}}), {});
  EXPECT_THAT(step.output(1).values(), ElementsAre(5, 11));
  EXPECT_THAT(step.gradients.at("w").values(), ElementsAre(1, 2, 1, 2));
}

TEST(Attributes, ThatNoOpReadsAreKeptAndPrintedAndChangeNothing) {
  const Graph graph;
  const Primitive relu = ops::ReLU().add_prim_attr("owner", std::string("ann"));
  // The planner has its own uses for these names.
  for (const char* name : {"dtype", "shape", "out"}) relu.add_prim_attr(name, 7);
  const Tensor y = relu(graph.constant(counting({3}, -1)));
  EXPECT_EQ(relu.attrs().at("owner"), Attr(std::string("ann")));
  EXPECT_THAT(plan(y).to_string(), HasSubstr("owner=ann"));
  EXPECT_THAT(graph.to_string(), HasSubstr("owner=ann"));
  EXPECT_THAT(values_of(y), ElementsAre(0, 0, 1));
  relu.del_prim_attr("owner").del_prim_attr("never set");
  EXPECT_FALSE(relu.attrs().contains("owner"));
  EXPECT_THAT(plan(y).to_string(), ::testing::Not(HasSubstr("owner")));
}

TEST(Attributes, ThatDoNotFitAreRefused) {
  const Graph graph;
  const Tensor x = graph.input("x", {2, 3});
  EXPECT_THAT([] { ops::Softmax().add_prim_attr("axis", 0.5); },
              refuses<TypeError>("Softmax", "axis must be int"));
  EXPECT_THAT([] { ops::Cast(DType::kInt8).del_prim_attr("dtype"); },
              refuses<ValueError>("no default"));
  EXPECT_THAT([&] { x.primitive().add_prim_attr("name", std::string("y")); },
              refuses<ValueError>("not a setting"));
  EXPECT_THAT(
      [&] {
        internal::PrimitiveAccess::make("Softmax", {{"axis", 0.5}})(x);
      },
      refuses<TypeError>("primitive_test.cc:", "\"axis\""));

  const Tensor y = ops::softmax(x);
  y.primitive().add_prim_attr("axis", 2);
  EXPECT_THAT([&] { plan(y); }, refuses<PlanError>("primitive_test.cc:", "Softmax", "axis 2"));
  y.primitive().del_prim_attr("axis");
  const Tensor z = ops::matmul(x, graph.input("w", {3, 3})).sum({0});
  z.primitive().add_prim_attr("keepdims", true);
  EXPECT_THAT([&] { plan(z); },
              refuses<PlanError>("ReduceSum", "float32[1, 3]", "float32[3]", "before the call"));
}

TEST(Calls, ANumberAfterTheInputsIsASetting) {
  const Graph graph;
  const Tensor x = graph.constant(counting({2}, 2, DType::kInt32));
  const Primitive compare = ops::LessEqualScalar();
  EXPECT_THAT(values_of(compare(x, 2.5)), ElementsAre(1, 0));
  EXPECT_THAT(values_of(compare(x, 3)), ElementsAre(1, 1));
  EXPECT_THAT(graph.to_string(), ::testing::Not(HasSubstr("Full")));
  EXPECT_THAT([&] { compare(x); }, refuses<TypeError>("LessEqualScalar", "other"));
  EXPECT_THAT([&] { compare.add_prim_attr("other", 1)(x, 2); }, refuses<ValueError>("fixed other"));
  EXPECT_THAT([] { ops::Add().apply({}); }, refuses<TypeError>("Add", "must be a tensor"));
  EXPECT_THAT([] { ops::Add()(1, 2); }, refuses<TypeError>("primitive_test.cc:", "a tensor"));
}

TEST(Names, AppearInPlansAndErrors) {
  const Graph graph;
  const Tensor x = graph.input("x", {4, 4});
  const Graph::Scope scope(graph, "mlp");
  const Primitive down =
      ops::MatMul().set_prim_instance_name("down").init_prim_io_names({"hidden", "weight"}, {"y"});
  const std::string title = "MatMul \"mlp.down\" (hidden, weight -> y)";
  EXPECT_THAT(
      [&] {
        down(x, graph.input("short", {3, 4}));
      },
      refuses<ValueError>("primitive_test.cc:", title));
  const Tensor y = down(x, x);
  EXPECT_THAT(plan(y).to_string(), AllOf(HasSubstr("mlp.down"), HasSubstr("hidden, weight -> y")));
  down.shard({{1, 2}, {1, 1}});
  EXPECT_THAT([&] { plan(y, {.devices = 2}); },
              refuses<PlanError>(title, "2 ways in input 0 \"hidden\"", "input 1 \"weight\""));
}

TEST(Names, OfOtherLanguagesFilesOutliveTheirText) {
  const Location at = internal::location_at(std::string("/home/ann/train.py"), 41);
  EXPECT_EQ(at.file, internal::location_at("/home/ann/train.py", 7).file);
  EXPECT_THAT([&] { Graph().input("x", {2}, DType::kFloat32, 1, at); },
              refuses<ValueError>("train.py:41: Input \"x\"", "batch_dim 1", "0 to 0"));
}

TEST(Graph, ListsItsTensorsByKind) {
  const Graph graph(5);
  const Tensor x = graph.input("x", {2});
  const Tensor total = graph.buffer("total", filled({}, 0));
  const Tensor scaled = x * graph.parameter("w", {2}, init::ones());
  const Primitive twice = ops::Exp().set_prim_instance_name("twice");
  const Tensor loss = ops::ReduceSum().set_prim_instance_name("loss")(twice(twice(scaled)));
  ops::assign_add(total, 1);
  graph.constant(filled({1}, 1));
  EXPECT_THAT(names_of(graph.inputs()), ElementsAre("x"));
  EXPECT_THAT(names_of(graph.parameters()), ElementsAre("w"));
  EXPECT_THAT(names_of(graph.buffers()), ElementsAre("total"));
  EXPECT_THAT(names_of(graph.outputs()), ElementsAre("loss"));
  EXPECT_THAT(graph.tensor("loss").shape(), IsEmpty());
  EXPECT_EQ(Graph::of(loss), graph);
  EXPECT_EQ(graph.seed(), 5);
  EXPECT_THAT([&] { graph.tensor("twice"); }, refuses<ValueError>("2 results"));
  EXPECT_THAT([&] { graph.tensor("y"); }, refuses<ValueError>("\"y\""));
}

TEST(Graph, ConstantsAreShardedLikeParametersButAreNotAmongThem) {
  const Graph graph;
  const Tensor table = graph.constant(counting({4, 2}, 0, DType::kInt16));
  const Tensor y =
      ops::Mul().shard({{2, 1}, {2, 1}})(table, graph.parameter("w", filled({4, 2}, 2)));
  FirstStep step(plan({y.sum(), y}, {.optimizer = optim::SGD{}, .devices = 2}), {});
  EXPECT_THAT(step.output(1).values(), ElementsAre(0, 2, 4, 6, 8, 10, 12, 14));
  EXPECT_EQ(step.job.read(internal::PortKind::kParameter).size(), 1);
  EXPECT_THAT(step.job.read(internal::PortKind::kState), IsEmpty());
}

}  // namespace
}  // namespace shardwright::testing
