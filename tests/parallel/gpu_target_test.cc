// Plans suit the GPU that they are for: its attention kernels, and its memory.
#include "core/op/op.h"
#include "kernels/library/attention.h"
#include "parallel/cost/overhead.h"
#include "parallel/search/op_profile.h"
#include "parallel/search/search.h"
#include "tests/arrays.h"
#include "tests/files.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;

PlanOptions training_on(const std::string& cluster) {
  return {.optimizer = optim::SGD{},
          .device = DeviceKind::kCuda,
          .precision = Precision::kBf16Mixed,
          .cluster = cluster};
}

Tensor attention_loss(const Graph& graph, int64_t head, int64_t seq = 128, bool packed = false) {
  const auto operand = [&](const char* name) {
    return graph.parameter(name, {1, seq, 2, head}, init::normal(1));
  };
  const Tensor q = operand("q");
  const Tensor k = operand("k");
  const Tensor v = operand("v");
  return (packed ? ops::packed_attention(q, k, v, graph.input("starts", {1, seq}, DType::kInt32))
                 : ops::attention(q, k, v))
      .mean();
}

bool has_fused_attention(const Plan& plan) {
  return std::ranges::any_of(data_of(plan).program_of(0).calls, [](const internal::Call& call) {
    return call.kind == internal::kAttentionCall || call.kind == internal::kAttentionGradCall;
  });
}

// Whether cuDNN runs it. The slow path, a request for cuDNN and the search's estimate must agree.
bool takes_cudnn(PlanOptions options, int64_t head, int64_t seq = 128, bool packed = false) {
  const Graph graph;
  const Tensor loss = attention_loss(graph, head, seq, packed);
  const Plan step = plan(loss, options);
  const bool fused = has_fused_attention(step);
  EXPECT_EQ(std::ranges::count(step.slow_paths(), "blockwise_attention", &SlowPath::kind) == 0,
            fused);

  const internal::Ir& ir = *internal::PlanAccess::get(step).graph;
  const internal::Node& node = *std::ranges::find_if(
      ir.nodes, [](const internal::Node& each) { return each.op->name.ends_with("Attention"); });
  const internal::OpProfile probed =
      profile_op(ir, node, {true, true, true, false}, step.options());
  EXPECT_EQ(probed.forward.attention_flops > 0, fused);

  options.expansions = {{"dnn", "cuDNN"}};
  if (fused) {
    EXPECT_TRUE(has_fused_attention(plan(loss, options)));
  } else {
    EXPECT_THAT([&] { plan(loss, options); },
                ::testing::ThrowsMessage<PlanError>(HasSubstr("Those that do: pure.")));
  }
  return fused;
}

// The limits are those that cuDNN's front end checks.
TEST(GpuTarget, HeadsOver128HaveAGradientOnlyOnHopper) {
  EXPECT_TRUE(takes_cudnn(training_on(""), 256));
  EXPECT_TRUE(takes_cudnn(training_on("h200:1x8"), 256));
  EXPECT_FALSE(takes_cudnn(training_on("h100:1x8"), 264));
  EXPECT_TRUE(takes_cudnn(training_on("a100:1x8"), 128));
  EXPECT_FALSE(takes_cudnn(training_on("a100:1x8"), 136));
  PlanOptions options = training_on("");
  for (const auto& [architecture, largest] :
       {std::pair(75, 0), {89, 128}, {100, 128}, {120, 128}}) {
    options.gpu = {"Some GPU", architecture, 0};
    EXPECT_FALSE(takes_cudnn(options, largest + 8));
    EXPECT_TRUE(largest == 0 || takes_cudnn(options, largest));
  }
  options.cluster = "h100:1x8";
  EXPECT_TRUE(takes_cudnn(options, 256));
  options = training_on("a100:1x8");
  options.optimizer.reset();
  EXPECT_TRUE(takes_cudnn(options, 256));
}

TEST(GpuTarget, PackedAttentionTakesAnyLength) {
  EXPECT_TRUE(takes_cudnn(training_on(""), 64, 192, /*packed=*/true));
  EXPECT_FALSE(takes_cudnn(training_on(""), 60, 192, /*packed=*/true));
}

TEST(GpuTarget, AClustersFileStatesTheArchitecture) {
  const internal::ScratchFolder folder;
  const auto architecture = [&](const std::string& text) {
    return internal::read_cluster(folder.write("c.toml", text)).architecture;
  };
  EXPECT_EQ(architecture("kind = 'a100'"), 80);
  EXPECT_EQ(architecture("version = 1\nkind = 'h200'"), 90);
  EXPECT_EQ(architecture("kind = 'h100'\narchitecture = 100"), 100);
  // What `calibrate` wrote for A100s before it stated their architecture.
  EXPECT_EQ(architecture("version = 1\nkind = 'h100'\n[rates]\nprocessors = 108"), 80);
  EXPECT_EQ(architecture(to_toml(internal::node_of({"L40S", 89, 45'000 * kMiB}))), 89);
  EXPECT_THROW(architecture("kind = 'h100'\narchitecture = 9"), ValueError);
  EXPECT_THROW(architecture("kind = 'cpu'\narchitecture = 90"), ValueError);
}

TEST(GpuTarget, ASavedPlanTakesTheKernelsOfTheGpuThatLoadsIt) {
  const internal::ScratchFolder folder;
  const std::string path = folder.write("saved.plan", "");
  const Graph graph;
  const Tensor loss = attention_loss(graph, 256);
  plan(loss, training_on("h100:1x8")).save(path);
  EXPECT_TRUE(has_fused_attention(load_plan(path, {loss}, {.optimizer = optim::SGD{}})));
  EXPECT_FALSE(has_fused_attention(
      load_plan(path, {loss}, {.optimizer = optim::SGD{}, .cluster = "a100:1x8"})));
}

Tensor mlp_loss(const Graph& graph, int stages) {
  Tensor x = graph.input("x", {65536, 512});
  for (int layer = 0; layer < 12; ++layer) {
    const Tensor w = graph.parameter("w" + std::to_string(layer), {512, 512}, init::normal(0.1));
    Primitive matmul = ops::MatMul();
    if (stages > 1) matmul.set_stage(layer * stages / 12);
    x = ops::tanh(matmul(x, w));
  }
  return x.mean();
}

TEST(GpuOverhead, CountsEachCommunicatorAndEachPeer) {
  const auto nccl_mib = [](const std::string& cluster, int devices, int stages) {
    PlanOptions options = training_on(cluster);
    options.devices = devices;
    const Plan step = plan(mlp_loss(Graph(), stages), options);
    return overhead_of(data_of(step), internal::cluster_of(options)).nccl_bytes / kMiB;
  };
  // A connection has 12 MiB, a ring or a tree 24 of them, and NVLS 32 MiB for each member.
  EXPECT_EQ(nccl_mib("h100:1x8", 1, 1), 0);
  EXPECT_EQ(nccl_mib("h100:1x8", 2, 1), 24 * 12);
  EXPECT_EQ(nccl_mib("a100:1x8", 8, 1), 2 * 24 * 12);
  EXPECT_EQ(nccl_mib("h100:1x8", 8, 1), 2 * 24 * 12 + 8 * 32);
  // The middle stage has two peers, each with 32 connections, or with 2 in a job of many nodes.
  EXPECT_EQ(nccl_mib("h100:1x8", 3, 3), 2 * 32 * 12);
  EXPECT_EQ(nccl_mib("h100:2x3", 6, 3), 24 * 12 + 2 * 2 * 12 + 128);
}

TEST(GpuOverhead, HasRoomInWhatTheSearchPicks) {
  const Graph graph;
  const Tensor loss = mlp_loss(graph, 1);
  PlanOptions options = training_on("");
  options.mode = Mode::kAuto;
  options.devices = 2;
  const auto needed = [](const Plan& step) {
    return step.peak_bytes() + internal::reserve_bytes(DeviceKind::kCuda) +
           overhead_of(data_of(step), internal::cluster_of(step.options())).bytes();
  };
  // The quickest plan's arena would still fit, were its overhead left out.
  const int64_t memory = needed(plan(loss, options)) - 100 * kMiB;
  options.gpu = {"Small", 90, memory};
  EXPECT_LE(needed(plan(loss, options)), memory);
}

}  // namespace
}  // namespace shardwright::testing
