// Matmuls that share an operand run as one, and compute what they did apart.
#include "models/lora.h"
#include "tests/arrays.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using internal::Call;
using internal::CallKind;
using internal::PortKind;
using ::testing::ElementsAre;

// The matmuls that the first rank runs for the layers whose names hold one of `parts`.
int count_matmuls(const Plan& plan, const std::vector<std::string>& parts) {
  return static_cast<int>(
      std::ranges::count_if(data_of(plan).program_of(0).calls, [&](const Call& call) {
        return call.kind == CallKind::kMatMul &&
               std::ranges::any_of(parts, [&](const std::string& part) {
                 return (call.name + ",").find(part) != std::string::npos;
               });
      }));
}

Plan llama_plan(const std::string& parallel, DeviceKind device, int64_t lora_rank = 0) {
  models::LanguageModel model = models::build(models::preset("llama-mini"));
  if (lora_rank > 0) model = add_lora(model, {.rank = lora_rank});
  PlanOptions options{.optimizer = optim::AdamW{}, .device = device};
  if (device == DeviceKind::kCuda) options.precision = Precision::kBf16Mixed;
  options.parallel = parallel;
  return plan(model.loss, options);
}

// For Q, K and V, and for gate and up. Apart, they would have nine and six.
std::vector<int> matmuls_of_a_layer(const Plan& plan) {
  return {count_matmuls(plan, {"1.attn.q,", "1.attn.k,", "1.attn.v,"}),
          count_matmuls(plan, {"1.mlp.gate,", "1.mlp.up,"})};
}

TEST(JoinedMatmuls, ALlamaHasOneForwardOneForTheInputAndOneForTheWeights) {
  for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    for (const char* parallel : {"dp=1", "tp=2,num_micro_batches=2", "tp=2,sp=1"})
      EXPECT_THAT(matmuls_of_a_layer(llama_plan(parallel, device)), ElementsAre(3, 3)) << parallel;
  }
  // Gradients that are all-reduced stay dense, so only those of one size share a matmul.
  EXPECT_THAT(matmuls_of_a_layer(llama_plan("dp=2", DeviceKind::kCuda)), ElementsAre(4, 3));
}

TEST(JoinedMatmuls, AdaptersShareTheirsAndAddIntoTheBaseResult) {
  const Plan lora = llama_plan("dp=1", DeviceKind::kCuda, 8);
  EXPECT_THAT(matmuls_of_a_layer(lora), ElementsAre(2, 2));
  EXPECT_EQ(count_matmuls(lora, {"1.attn.q_lora_a", "1.attn.k_lora_a", "1.attn.v_lora_a"}), 3);
  EXPECT_EQ(count_matmuls(lora, {"1.mlp.up_lora_a", "1.mlp.gate_lora_a"}), 3);
  int sums = 0;
  for (const Call& call : data_of(lora).program_of(0).calls) {
    if (call.name.find("_lora_sum") == std::string::npos) continue;
    EXPECT_TRUE(has_flag(call, "accumulate")) << describe(call);
    ++sums;
  }
  EXPECT_EQ(sums, 4 * 7);
}

// Three layers on one input. Ops that the joining does not know then mix their results.
struct ThreeProjections {
  explicit ThreeProjections(bool transposed) {
    const Tensor x =
        graph.input("x", {12, 8}, DType::kFloat64) * graph.parameter("gain", random_array({8}, 9));
    std::vector<Tensor> y;
    for (const int64_t width : {32, 8, 8}) {
      const std::string name = "layer" + std::to_string(y.size());
      const Shape shape = transposed ? Shape{width, 8} : Shape{8, width};
      const Tensor w = graph.parameter(name + ".w", random_array(shape, y.size()));
      const Tensor product = ops::MatMul(false, transposed).set_prim_instance_name(name)(x, w);
      y.push_back(product + graph.parameter(name + ".b", random_array({width}, 5 + y.size())));
    }
    loss = ops::tanh(y[0]).mean() + (ops::tanh(y[1]) * ops::tanh(y[2])).mean();
  }

  // Generated code in place of each matmul leaves nothing to join.
  Plan unjoined() const {
    return plan(loss, {.optimizer = optim::SGD{0.5}, .expansions = {{"blas", "pure"}}});
  }

  Graph graph;
  Tensor loss;
};

TEST(JoinedMatmuls, GiveWhatSeparateOnesDoWithBiasesInEveryLayout) {
  const Arrays feeds = {{"x", random_array({12, 8}, 7)}};
  for (const bool transposed : {false, true}) {
    const ThreeProjections model(transposed);
    internal::LocalJob apart(model.unjoined(), internal::make_reference_device);
    for (int step = 0; step < 2; ++step) apart.run(feeds);
    for (const auto& [devices, micro_batches, zero] :
         {std::tuple(1, 1, 0), {1, 5, 0}, {2, 1, 0}, {2, 2, 1}, {2, 2, 2}, {2, 1, 3}, {5, 1, 0}}) {
      SCOPED_TRACE(::testing::Message() << transposed << devices << micro_batches << zero);
      PlanOptions options{.optimizer = optim::SGD{0.5}, .devices = devices};
      options.num_micro_batches = micro_batches;
      options.zero = zero;
      const Plan joined = plan(model.loss, options);
      // Micro-batches of two sizes have a task each.
      const int tasks = micro_batches == 5 ? 2 : 1;
      EXPECT_LT(count_matmuls(joined, {"layer"}), 9 * tasks);
      if (zero == 0 && (transposed || devices == 1)) {
        EXPECT_EQ(count_matmuls(joined, {"layer"}), 3 * tasks);
      }
      internal::LocalJob job(joined, internal::make_reference_device);
      for (int step = 0; step < 2; ++step) job.run(feeds);
      for (const PortKind kind : {PortKind::kGradient, PortKind::kParameter}) {
        const Arrays found = job.read(kind);
        for (const auto& [name, expected] : apart.read(kind)) {
          EXPECT_THAT(found.at(name).values(),
                      ::testing::Pointwise(::testing::DoubleNear(1e-12), expected.values()))
              << name;
        }
      }
    }
  }
}

TEST(JoinedMatmuls, OneThatNeedsTheResultOfAnotherStaysApart) {
  const Graph graph;
  const Tensor x = graph.input("x", {4, 8}, DType::kFloat64);
  const auto weight = [&](const char* name) {
    return graph.parameter(name, random_array({8, 8}, 1));
  };
  const Tensor first = ops::MatMul().set_prim_instance_name("first")(x, weight("a"));
  const Tensor second =
      ops::MatMul().set_prim_instance_name("second")(x, weight("b") * first.sum());
  EXPECT_EQ(count_matmuls(plan(ops::tanh(second).sum(), {}), {"first", "second"}), 2);
}

}  // namespace
}  // namespace shardwright::testing
