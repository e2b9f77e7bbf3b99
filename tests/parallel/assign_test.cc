// Writes to parameters and buffers follow the order of the program, however the job is spread.
#include <cmath>

#include "tests/arrays.h"
#include "tests/parallel/random_marks.h"

namespace shardwright::testing {
namespace {

using internal::PortKind;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

const PlanOptions kTraining = {.optimizer = optim::SGD{1}};

// A loss with gradient 1, for graphs whose point is elsewhere.
Tensor any_loss(const Graph& graph) { return graph.parameter("any", filled({}, 0)) + 0; }

std::vector<double> state(FirstStep& step, const std::string& name) {
  return step.job.read(PortKind::kParameter).at(name).values();
}

TEST(Assign, SaysThatItUpdatesAParameter) {
  for (const char* name : {"Assign", "AssignAdd", "AssignSub", "SGD", "AdamW"}) {
    EXPECT_TRUE(internal::PrimitiveAccess::make(name).update_parameter()) << name;
  }
  EXPECT_FALSE(ops::Add().update_parameter());
}

TEST(Assign, IsNeitherDroppedNorMergedNorRecomputed) {
  const Graph graph;
  const Tensor count = graph.buffer("count", Array(DType::kInt64, {}));
  const Primitive add = ops::AssignAdd().recompute();
  add(count, 1);
  add(count, 1);
  const Tensor loss = graph.parameter("w", filled({}, 1)) * count;
  add(count, 1);
  const Plan planned = plan(loss, kTraining);
  EXPECT_THAT(planned.to_string(), ::testing::Not(::testing::HasSubstr("recomputed")));
  FirstStep step(planned, {});
  EXPECT_THAT(state(step, "count"), ElementsAre(3));
  step.job.run({});
  EXPECT_THAT(state(step, "count"), ElementsAre(6));
  EXPECT_THAT(state(step, "w"), ElementsAre(1 - 2 - 5));
}

TEST(Assign, ReadsAndTheirGradientsSeeTheValueOfTheirPlaceInTheProgram) {
  for (int devices : {1, 2}) {
    const Graph graph;
    const Tensor b = graph.buffer("b", counting({2}, 1));
    b.primitive().shard({{devices}});
    const Tensor view = ops::identity(b);
    const Tensor before = ops::Mul().recompute()(graph.parameter("u", filled({2}, 1)), b);
    const Tensor given = ops::assign(b, b * 10);
    const Tensor after = graph.parameter("v", filled({2}, 1)) * b;
    ops::assign_sub(b, 1);
    FirstStep step(plan({(ops::square(before) + after).sum(), view, given, b},
                        {.optimizer = optim::SGD{1}, .devices = devices}),
                   {});
    EXPECT_THAT(step.gradients.at("u").values(), ElementsAre(2, 8));
    EXPECT_THAT(step.gradients.at("v").values(), ElementsAre(10, 20));
    EXPECT_THAT(step.output(1).values(), ElementsAre(1, 2));
    EXPECT_THAT(step.output(2).values(), ElementsAre(10, 20));
    EXPECT_THAT(step.output(3).values(), ElementsAre(9, 19));
    EXPECT_THAT(state(step, "b"), ElementsAre(9, 19));
  }
}

TEST(Assign, SwapsTwoBuffersInCompiledKernels) {
  const Graph graph;
  const Tensor a = graph.buffer("a", counting({2, 2}, 0, DType::kUInt8));
  const Tensor b = graph.buffer("b", counting({2, 2}, 4, DType::kUInt8));
  const Tensor old = a.transpose();
  ops::assign(a, b);
  ops::assign(b, old);
  internal::LocalJob job(plan(any_loss(graph), kTraining));
  job.run({});
  EXPECT_THAT(job.read(PortKind::kParameter).at("a").values(), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(job.read(PortKind::kParameter).at("b").values(), ElementsAre(0, 2, 1, 3));
}

TEST(Assign, TheOptimizerStartsFromTheAssignedWeight) {
  const Graph graph;
  const Tensor w = graph.parameter("w", counting({2}, 1));
  const Tensor other = graph.parameter("other", filled({2}, 3));
  const Tensor before = ops::square(w).sum();
  ops::assign_add(w, other);
  internal::LocalJob job(plan(before + ops::square(w).sum(), {.optimizer = optim::SGD{0.25}}));
  job.run({});
  // The gradient is 2 * (1, 2) + 2 * (4, 5), and none of it reaches the value that was added.
  EXPECT_THAT(job.read(PortKind::kParameter).at("w").values(), ElementsAre(4 - 2.5, 5 - 3.5));
  EXPECT_FALSE(job.read(PortKind::kGradient).contains("other"));
}

TEST(Assign, LastsOnlyInAStepWithFiniteGradients) {
  const Graph graph;
  const Tensor x = graph.input("x", {1});
  const Tensor total = graph.buffer("total", filled({1}, 5));
  const Tensor loss = (x * graph.parameter("w", filled({1}, 1))).sum();
  ops::assign_add(total, x);
  FirstStep step(plan(loss, kTraining), {{"x", filled({1}, NAN)}});
  step.job.run({{"x", filled({1}, 2)}}, /*update=*/false);
  EXPECT_THAT(state(step, "total"), ElementsAre(5));

  FirstStep forward(plan(total), {{"x", filled({1}, 2)}});
  EXPECT_THAT(forward.output().values(), ElementsAre(7));
  EXPECT_THAT(state(forward, "total"), ElementsAre(5));
}

TEST(Assign, NeedsItsInputsOnlyInTraining) {
  const Graph graph;
  const Tensor loss = any_loss(graph);
  ops::assign(graph.buffer("last", filled({2}, 0)), graph.input("x", {2}));
  EXPECT_EQ(FirstStep(plan(loss), {}).loss(), 0);
  EXPECT_THAT([&] { FirstStep(plan(loss, kTraining), {}); }, refuses<ValueError>("\"x\""));
}

TEST(Assign, ARunningMeanCoversTheWholeBatchAndReturnsToItsStage) {
  const Graph graph;
  const Tensor mean = graph.buffer("mean", filled({2}, 8));
  const Tensor centred = ops::Sub().set_stage(0)(graph.input("x", {8, 2}), mean);
  const Tensor h = ops::Mul().set_stage(1)(centred, graph.parameter("w", filled({2}, 2)));
  ops::AssignAdd().set_prim_instance_name("track")(mean, h.mean({0}));
  for (int micro_batches : {1, 3}) {
    FirstStep step(
        plan(h.sum(),
             {.optimizer = optim::SGD{}, .devices = 4, .num_micro_batches = micro_batches}),
        {{"x", counting({8, 2}, 2)}});
    EXPECT_THAT(state(step, "mean"), ElementsAre(8 + 2 * (9 - 8), 8 + 2 * (10 - 8)));
  }

  const Tensor needs_it = (h - mean).sum();
  EXPECT_THAT(
      [&] { plan(needs_it, {.optimizer = optim::SGD{}, .devices = 2, .num_micro_batches = 2}); },
      refuses<PlanError>("assign_test.cc:", "whole batch", "num_micro_batches=1"));
  EXPECT_THAT([&] { plan(ops::Neg().set_stage(0)(mean), {.devices = 2}); },
              refuses<PlanError>("earlier stage", "set_stage(1)"));
}

TEST(Assign, AnAverageOfAWeightStaysOnItsStage) {
  const Graph graph;
  const Tensor w = graph.parameter("w", filled({2}, 4));
  const Tensor average = graph.buffer("average", filled({2}, 0));
  const Tensor y = ops::Mul().set_stage(1)(ops::Exp().set_stage(0)(graph.input("x", {2})), w);
  ops::assign(average, (average + w) / 2);
  const Plan planned = plan(y.sum(), {.optimizer = optim::SGD{}, .devices = 2});
  EXPECT_THAT(planned.boxes(w, 0), IsEmpty());
  EXPECT_THAT(planned.boxes(average, 0), IsEmpty());
  FirstStep step(planned, {{"x", filled({2}, 0)}});
  EXPECT_THAT(state(step, "average"), Each(2));
}

TEST(Assign, RefusesWhatItCannotWrite) {
  const Graph graph;
  const Tensor x = graph.input("x", {2});
  const Tensor counts = graph.buffer("counts", Array(DType::kInt32, {2}));
  EXPECT_THAT([&] { ops::assign(x, 1); },
              refuses<TypeError>("assign_test.cc:", "a parameter or a buffer", "Input \"x\""));
  EXPECT_THAT([&] { ops::assign(graph.constant(filled({2}, 0)), x); },
              refuses<TypeError>("buffer"));
  EXPECT_THAT([&] { ops::assign(counts, x); }, refuses<TypeError>("int32", "astype"));
  EXPECT_THAT(
      [&] {
        ops::assign(counts, graph.arange(4).reshape({2, 2}));
      },
      refuses<ValueError>("[2, 2]", "[2]"));
}

// A loss whose graph reads and writes its variables in a random order.
Tensor random_program(const Graph& graph, Dice& dice) {
  const std::vector<Tensor> variables = {graph.parameter("w", random_array({3}, dice.seed())),
                                         graph.parameter("v", random_array({5, 3}, dice.seed())),
                                         graph.buffer("b", random_array({3}, dice.seed())),
                                         graph.buffer("c", random_array({5, 3}, dice.seed()))};
  std::vector<Tensor> pool = {graph.input("x", {5, 3}, DType::kFloat64) * variables[0]};
  for (int64_t left = dice.between(2, 8); left > 0; --left) {
    const Tensor variable = dice.pick(variables);
    if (dice.chance(50)) {
      pool.push_back(ops::tanh(pool.back() * variable + dice.pick(pool)));
      continue;
    }
    Tensor value = dice.pick(dice.chance(50) ? pool : variables);
    if (value.ndim() > variable.ndim()) value = value.mean({0});
    dice.pick<Primitive>({ops::Assign(), ops::AssignAdd(), ops::AssignSub()})(variable, value);
  }
  return ops::square(pool.back()).mean();
}

TEST(Assign, RandomProgramsWithRandomMarksMatchOneDevice) {
  constexpr int kCases = 150;
  int looped = 0;
  for (uint64_t seed = 0; seed < kCases; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Tensor loss = random_program(Graph(), dice);
    PlanOptions options = {.optimizer = optim::AdamW{.lr = 0.1, .eps = 1e-3},
                           .devices = static_cast<int>(dice.between(1, 6)),
                           .num_micro_batches = static_cast<int>(dice.between(1, 3))};
    mark_randomly(loss, options.devices, dice);
    try {
      plan(loss, options);
    } catch (const PlanError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("a value of the whole batch"));
      options.num_micro_batches = 1;
    }
    looped += options.num_micro_batches > 1 ? 1 : 0;
    EXPECT_TRUE(matches_one_device(plan(loss, options), {{"x", random_array({5, 3}, seed)}}));
  }
  EXPECT_GE(looped, kCases / 3);
}

}  // namespace
}  // namespace shardwright::testing
