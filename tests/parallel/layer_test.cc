// Marks on whole layers, recomputation, and what each mode makes of marks.
#include <array>

#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

// Blocks that widen, drop out and narrow again. Each ends in a view.
struct Stack {
  Stack() {
    const Graph::Scope all(graph, "", whole);
    Tensor x = graph.input("x", {kBatch, kWidth});
    for (size_t i = 0; i < blocks.size(); ++i) {
      const std::string name = "blocks." + std::to_string(i);
      const Graph::Scope scope(graph, name, blocks[i]);
      const Tensor up = graph.parameter(name + ".up", {kWidth, 4 * kWidth}, init::normal(0.3));
      const Tensor down = graph.parameter(name + ".down", {4 * kWidth, kWidth}, init::normal(0.3));
      const Tensor wide = ops::MatMul().set_prim_instance_name("mlp.up")(x, up);
      const Tensor dropped = ops::Dropout(0.25).set_prim_instance_name("mlp.drop")(ops::tanh(wide));
      x = ops::matmul(dropped, down).reshape({kBatch, 2, -1}).reshape({kBatch, -1});
      wides.push_back(wide);
    }
    loss = ops::square(x).mean();
  }

  Plan planned(int devices = 1, Mode mode = Mode::kSemiAuto) const {
    return plan(loss, {.optimizer = optim::SGD{0.1}, .devices = devices, .mode = mode});
  }

  static constexpr int64_t kBatch = 64;
  static constexpr int64_t kWidth = 4;
  Graph graph;
  Layer whole;
  std::array<Layer, 4> blocks;
  std::vector<Tensor> wides;
  Tensor loss;
  Arrays feeds = {{"x", random_array({kBatch, kWidth}, 1, DType::kFloat32)}};
};

void expect_less_memory_and_the_same_bits(const Stack& stack, const Plan& kept, int devices) {
  const Plan recomputed = stack.planned(devices);
  EXPECT_LT(recomputed.peak_bytes(), kept.peak_bytes());
  // Compiled, since the reference kernels round only what they store.
  const auto gradients = [&](const Plan& planned) {
    internal::LocalJob job(planned);
    job.run(stack.feeds);
    return job.read(internal::PortKind::kGradient);
  };
  EXPECT_EQ(gradients(recomputed), gradients(kept));
}

TEST(Recompute, APrimitiveLowersThePeakAndKeepsTheDropoutMask) {
  const Stack stack;
  const Plan kept = stack.planned(2);
  const std::vector<Primitive> dropouts = stack.graph.primitives("blocks.*.mlp.drop");
  ASSERT_THAT(dropouts, SizeIs(4));
  for (const Primitive& dropout : dropouts) dropout.recompute();
  expect_less_memory_and_the_same_bits(stack, kept, 2);
}

TEST(Recompute, LayersKeepTheirInputsAndSoAreRecomputedOneAtATime) {
  const Stack stack;
  const Plan kept = stack.planned();
  stack.whole.recompute();
  const int64_t all_at_once = stack.planned().peak_bytes();
  for (const Layer& block : stack.blocks) block.recompute();
  EXPECT_LT(stack.planned().peak_bytes(), all_at_once * 2 / 3);
  expect_less_memory_and_the_same_bits(stack, kept, 1);
}

TEST(Recompute, ThePrimitivesFlagBeatsTheLayersAndTheInnerLayersTheOuters) {
  const Stack stack;
  stack.whole.recompute();
  stack.blocks[1].recompute(false);
  stack.blocks[2].recompute(false);
  stack.wides[2].primitive().recompute();
  stack.wides[3].primitive().recompute(false);
  const Plan planned = stack.planned();
  std::vector<bool> flags;
  for (const internal::Decision& decision : internal::PlanAccess::get(planned).decisions) {
    if (decision.name.ends_with("mlp.up")) flags.push_back(decision.recompute);
  }
  EXPECT_THAT(flags, ElementsAre(true, false, true, false));
  EXPECT_TRUE(matches_one_device(planned, stack.feeds));
}

TEST(Layers, GiveTheirStageToTheirPrimitivesAndParameters) {
  const Stack stack;
  stack.whole.set_stage(1);
  stack.blocks[0].set_stage(0);
  stack.wides[1].primitive().set_stage(0);
  const Plan planned = stack.planned(2);
  for (size_t i = 0; i < stack.wides.size(); ++i) {
    const Tensor up = stack.graph.tensor("blocks." + std::to_string(i) + ".up");
    EXPECT_THAT(planned.boxes(stack.wides[i], i < 2 ? 1 : 0), IsEmpty()) << i;
    EXPECT_THAT(planned.boxes(up, i < 2 ? 0 : 1), SizeIs(1)) << i;
  }
  EXPECT_THAT(planned.boxes(stack.graph.tensor("blocks.1.down"), 0), IsEmpty());
  EXPECT_TRUE(matches_one_device(planned, stack.feeds));

  stack.blocks[3].set_stage(0);
  EXPECT_THAT([&] { stack.planned(2); },
              refuses<PlanError>("layer_test.cc:", "blocks.3.mlp.up", "set_stage(1)"));
  EXPECT_THAT([] { Layer().set_stage(-1); }, refuses<ValueError>("from 0"));
}

TEST(Modes, ObeyMarksOrIgnoreThemWithOneWarning) {
  const Layout layout({1, -1}, {"dp", "tp"});
  const Strategy named = {layout({"dp", "None"}), layout({"None", "tp"})};
  for (const Strategy& strategy : {Strategy{{1, 1}, {1, 2}}, named}) {
    const Stack stack;
    for (const Primitive& up : stack.graph.primitives("blocks.*.mlp.up")) up.shard(strategy);
    stack.blocks[0].set_stage(0);
    stack.blocks[3].set_stage(1);
    const auto check = [&](Mode mode, int rank, const Box& box) {
      const Plan planned = stack.planned(4, mode);
      EXPECT_THAT(planned.boxes(stack.wides[3], rank), ElementsAre(box));
      EXPECT_TRUE(matches_one_device(planned, stack.feeds));
      return planned.warnings();
    };
    EXPECT_THAT(check(Mode::kSemiAuto, 3, {{0, 64}, {8, 16}}), IsEmpty());
    EXPECT_THAT(check(Mode::kAuto, 3, {{0, 64}, {8, 16}}), IsEmpty());
    EXPECT_THAT(check(Mode::kDataParallel, 3, {{48, 64}, {0, 16}}),
                ElementsAre(AllOf(HasSubstr("data_parallel"), HasSubstr("ignores"))));
    EXPECT_THAT(check(Mode::kStandAlone, 0, {{0, 64}, {0, 16}}),
                ElementsAre(HasSubstr("stand_alone")));
  }
  EXPECT_THAT(Stack().planned(4, Mode::kDataParallel).warnings(), IsEmpty());
}

TEST(Modes, AParameterLiesAsItsOwnMarkSaysWhateverItsUserWants) {
  const Stack stack;
  const Tensor up = stack.graph.tensor("blocks.0.up");
  stack.wides[0].primitive().shard({{1, 1}, {1, 2}});
  up.primitive().shard({{2, 1}});
  EXPECT_THAT(stack.planned(2).boxes(up, 1), ElementsAre(Box{{2, 4}, {0, 16}}));
  EXPECT_TRUE(matches_one_device(stack.planned(2), stack.feeds));
}

}  // namespace
}  // namespace shardwright::testing
