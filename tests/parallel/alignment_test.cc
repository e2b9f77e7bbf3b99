// Odd sizes leave no matmul of a GPU's plan misaligned, and uneven shards start at aligned places.
#include "kernels/generate.h"
#include "models/lora.h"
#include "tests/arrays.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

// The rule of cuBLASLt's manual, spelled here again: every address and step is a multiple of 16
// bytes, but for the step from one element to the next.
std::vector<std::string> misaligned_matmuls(const Plan& plan) {
  std::vector<std::string> found;
  for (const internal::Stage& stage : data_of(plan).stages) {
    for (const internal::Program& program : stage.programs) {
      for (const internal::Call& call : program.calls) {
        if (call.kind != internal::CallKind::kMatMul) continue;
        std::vector<internal::View> views = call.inputs;
        views.push_back(call.outputs[0]);
        for (const internal::View& view : views) {
          int64_t elements = view.offset;
          for (size_t d = 0; d < view.shape.size(); ++d) {
            if (view.shape[d] > 1 && view.strides[d] != 1) elements |= view.strides[d];
          }
          if (elements * size_of(view.dtype) % 16 != 0) found.push_back(describe(call));
        }
      }
    }
  }
  return found;
}

Plan plan_on_h100s(const Tensor& loss, const std::string& parallel) {
  return plan(loss, {.optimizer = optim::AdamW{},
                     .clip_norm = 1,
                     .parallel = parallel,
                     .device = DeviceKind::kCuda,
                     .precision = Precision::kBf16Mixed});
}

// Layers repeat, so two of each model have all its shapes.
models::Config two_layers_of(const std::string& preset) {
  models::Config config = models::preset(preset);
  config.layers = 2;
  return config;
}

models::Config published_gpt2() {
  models::Config config = two_layers_of("gpt2-124m");
  config.vocab = 50257;
  config.embedding_dropout = config.attention_dropout = config.residual_dropout = 0.1;
  return config;
}

TEST(Alignment, PublishedGpt2HasNoMisalignedMatmul) {
  const models::LanguageModel model = models::build(published_gpt2());
  for (const char* parallel : {"dp=1", "dp=2,zero=3,num_micro_batches=4", "tp=2", "pp=2"}) {
    EXPECT_THAT(misaligned_matmuls(plan_on_h100s(model.loss, parallel)), ::testing::IsEmpty())
        << parallel;
  }
}

TEST(Alignment, TheLossMovesSixteenBytesOfPaddedLogitsAtATimeAndInPlace) {
  const Plan step = plan_on_h100s(models::build(published_gpt2()).loss, "dp=1");
  int kernels = 0;
  for (const internal::Call& call : data_of(step).program_of(0).calls) {
    const auto is_logits = [](const internal::View& view) {
      return view.dtype == DType::kBFloat16 && std::ranges::count(view.strides, 50264) > 0;
    };
    const auto gradient = std::ranges::find_if(call.outputs, is_logits);
    if (call.kind != internal::CallKind::kGenerated || gradient == call.outputs.end()) continue;
    ++kernels;
    EXPECT_THAT(call.inputs, ::testing::Contains(*gradient));
    EXPECT_THAT(
        internal::generate_cuda(call).text,
        ::testing::AllOf(::testing::HasSubstr("fetch<8>"), ::testing::HasSubstr("flush<8>")));
  }
  EXPECT_GT(kernels, 0);
}

TEST(Alignment, FineTunesOfQwenAndLlamaHaveNoMisalignedMatmul) {
  const models::Config qwen = {.family = models::Family::kLlama,
                               .layers = 2,
                               .width = 1024,
                               .heads = 16,
                               .kv_heads = 8,
                               .ffn = 3072,
                               .vocab = 151936,
                               .seq = 8192,
                               .batch = 4,
                               .head_size = 128,
                               .qk_norm = true,
                               .packed = true};
  EXPECT_THAT(misaligned_matmuls(plan_on_h100s(models::build(qwen).loss, "dp=1")),
              ::testing::IsEmpty());
  models::Config llama = two_layers_of("llama3-8b");
  llama.batch = 2;
  llama.seq = 4096;
  llama.packed = true;
  for (const int64_t rank : {16, 4}) {
    const Tensor loss = add_lora(models::build(llama), {.rank = rank}).loss;
    EXPECT_THAT(misaligned_matmuls(plan_on_h100s(loss, "dp=1")), ::testing::IsEmpty()) << rank;
  }
}

TEST(Alignment, LlamaOnSixGpusHasNoMisalignedMatmul) {
  models::Config llama = two_layers_of("llama3-8b");
  llama.batch = 2;
  const models::LanguageModel model = models::build(llama);
  for (const char* parallel : {"tp=6", "tp=6,sp=1,num_micro_batches=2"}) {
    EXPECT_THAT(misaligned_matmuls(plan_on_h100s(model.loss, parallel)), ::testing::IsEmpty())
        << parallel;
  }
}

TEST(Alignment, LargeUnevenShardsAreMultiplesOfEightAndTrainAsOneDeviceDoes) {
  const Graph graph;
  const Tensor table = graph.parameter("table", {400, 3}, DType::kFloat64, init::normal(1));
  const Tensor ids = graph.input("ids", {4}, DType::kInt32);
  const Tensor rows = ops::embedding(ids, table);
  const Tensor scores = ops::matmul(rows, ops::transpose(table, {1, 0}));
  scores.primitive().shard({{2, 1}, {1, 3}});
  const Tensor loss = ops::cross_entropy(ops::dropout(scores, 0.3), ids);
  for (const int zero : {0, 3}) {
    const Plan step = plan(loss, {.optimizer = optim::AdamW{}, .devices = 6, .zero = zero});
    // 50 groups of 8, as 17, 17 and 16.
    EXPECT_EQ(step.boxes(scores, 1).at(0).at(1), (Range{136, 272}));
    EXPECT_EQ(step.boxes(scores, 2).at(0).at(1), (Range{272, 400}));
    // The look-up shards the table as the matmul does, so only ZeRO moves it.
    for (const CollectiveInfo& collective : step.collectives("forward"))
      EXPECT_TRUE(zero == 3 || collective.kind == "all_reduce") << collective.kind;
    EXPECT_TRUE(matches_one_device(step, {{"ids", Array(DType::kInt32, {4}, {0, 135, 136, 399})}}));
  }
}

}  // namespace
}  // namespace shardwright::testing
