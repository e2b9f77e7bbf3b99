// check_elim: the simplifier asks each primitive whether another tensor can stand for its result.
#include "core/graph/marks.h"
#include "core/op/op.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Tensors = std::vector<Tensor>;

// A negation with an answer of its own, so that a fold shows in the result.
struct Negation : ops::Neg {
  explicit Negation(CheckElim function) { override_check_elim(std::move(function)); }
};

std::optional<Tensor> its_input(const Tensors& inputs) { return inputs[0]; }

class Folding : public ::testing::Test {
 protected:
  std::vector<double> run(const Tensor& y, const PlanOptions& options = {}) const {
    return FirstStep(plan(y, options), {{"x", counting({4}, 1)}}).output().values();
  }

  const Graph graph_;
  const Tensor x_ = graph_.input("x", {4}, DType::kFloat64);
};

TEST_F(Folding, AnOpAnswersForItself) {
  EXPECT_EQ(ops::Identity().check_elim({x_}).value().name(), "x");
  EXPECT_FALSE(ops::Neg().check_elim({x_}));
  EXPECT_THAT([&] { ops::Identity().check_elim({}); }, refuses<TypeError>("Identity"));
  const Tensor same = ops::Identity().set_prim_instance_name("same")(x_);
  const Plan planned = plan(-same, {.devices = 2});
  EXPECT_THAT(planned.to_string(), Not(HasSubstr("same")));
  EXPECT_EQ(planned.boxes(same, 1), planned.boxes(x_, 1));
}

TEST_F(Folding, ASubclassOverridesTheAnswer) {
  const Tensor earlier = x_ * 10;
  EXPECT_THAT(run(Negation(its_input)(x_)), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(run(Negation([&](const Tensors&) { return earlier; })(x_) + 1),
              ElementsAre(11, 21, 31, 41));
  EXPECT_THAT(run(Negation([](const Tensors&) { return std::nullopt; })(x_)),
              ElementsAre(-1, -2, -3, -4));

  const Primitive kept = ops::Identity().set_prim_instance_name("kept");
  internal::PrimitiveAccess::override_check_elim(kept, [](const Tensors&) { return std::nullopt; });
  EXPECT_THAT(plan(kept(x_)).to_string(), HasSubstr("kept"));
  EXPECT_FALSE(kept.check_elim({x_}));
  EXPECT_TRUE(internal::PrimitiveAccess::builtin_check_elim(kept, {x_}));
}

TEST_F(Folding, TheGradientSkipsTheNode) {
  const Tensor loss = Negation(its_input)(graph_.parameter("w", filled({2}, 1))).sum();
  EXPECT_THAT(FirstStep(plan(loss, {.optimizer = optim::SGD{}}), {}).gradients.at("w").values(),
              ElementsAre(1, 1));
}

TEST_F(Folding, AMarkedNodeFoldsInEveryModeAndItsMarksStillHold) {
  const Tensor first = ops::Abs().set_stage(0)(x_);
  const Tensor y = Negation(its_input).shard({{2}}).set_stage(1)(first);
  const Plan planned = plan(y, {.devices = 4});
  EXPECT_THAT(planned.boxes(y, 3), ElementsAre(Box{{2, 4}}));
  EXPECT_THAT(planned.to_string(), HasSubstr("marked, folded"));
  for (Mode mode : {Mode::kSemiAuto, Mode::kDataParallel, Mode::kStandAlone}) {
    EXPECT_THAT(run(y, {.devices = 4, .mode = mode}), ElementsAre(1, 2, 3, 4));
  }
}

TEST_F(Folding, AWrongAnswerIsRefused) {
  const auto answering = [](const std::function<Tensor(const Tensor&)>& answer) {
    return [answer] {
      const Graph graph;
      graph.input("wide", {5});
      plan(Negation([&](const Tensors& x) { return answer(x[0]); })(graph.input("x", {4})));
    };
  };
  EXPECT_THAT(answering([&](const Tensor&) { return x_; }),
              refuses<PlanError>("fold_test.cc:", "Neg", "not of this graph"));
  EXPECT_THAT(answering([](const Tensor&) { return Tensor(); }),
              refuses<PlanError>("not of this graph"));
  EXPECT_THAT(answering([](const Tensor& x) { return Graph::of(x).tensor("wide"); }),
              refuses<PlanError>("float32[5]", "float32[4]"));
  EXPECT_THAT(answering([](const Tensor& x) { return x * 2; }),
              refuses<PlanError>("not made before it"));
  EXPECT_THAT(answering([](const Tensor& x) { return plan(x), x; }),
              refuses<PlanError>("plans, runs or saves"));
}

TEST_F(Folding, WhatASubclassThrowsPassesThroughAndLeavesTheGraphUsable) {
  bool ready = false;
  const Tensor y = Negation([&](const Tensors& inputs) {
    for (int i = 0; i < 100; ++i) ops::exp(inputs[0]);
    if (!ready) throw std::logic_error("not yet");
    return inputs[0];
  })(x_);
  EXPECT_THROW(plan(y), std::logic_error);
  ready = true;
  EXPECT_THAT(run(y), ElementsAre(1, 2, 3, 4));
}

TEST_F(Folding, AResolvedGraphKeepsTheAnswerWithoutTheSubclass) {
  const Tensor y = Negation(its_input)(x_);
  const auto resolved = internal::resolve_marks(internal::TensorAccess::ir(y));
  resolved->nodes.back().marks = nullptr;
  EXPECT_THAT(run(internal::TensorAccess::make(resolved, internal::TensorAccess::value(y))),
              ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace shardwright::testing
