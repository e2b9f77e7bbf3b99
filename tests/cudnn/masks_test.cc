// What cuDNN is given for attention's masks, and that the real library takes it.
#include <fmt/format.h>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/library/cudnn_attention.h"
#include "tests/cuda/library_calls.h"
#include "tests/cudnn/fixture.h"

namespace shardwright::internal {
namespace {

using enum AttentionInput;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

class CudnnMasks : public CudnnTest {};

// The forward pass of AttentionCall.CausalWithDocumentsAndPadding, whose kernels it shares.
TEST_F(CudnnMasks, OrdinaryDataIsAllCudnns) {
  const AttentionCalls calls =
      attention({.query = {12, 100, 2, 16},
                 .inputs = drawn_masks(samples_of_every_kind(),
                                       {kQueryDocuments, kKeyDocuments, kKeyMask}, 5)});
  Contents start = random_contents(calls.forward);
  for (const auto& [buffer, array] : calls.masks) start[buffer] = array;
  run_call(Runner::kGpu, calls.forward, start);
  // Queries by keys, with a line for each sample that has any.
  EXPECT_THAT(log_.take("cudnn sequences"),
              ElementsAre("cudnn sequences"
                          " 100x100"
                          " 100x65"  // Padding on the right sees the real keys.
                          " 15x15"   // Padding on the left sees nothing.
                          " 100x5"
                          " 25x25 45x45 15x15"
                          " 5x5 70x70 25x10"
                          " 35x25"              // As far as the first key after a hole.
                          " 15x15 20x20 15x15"  // Not the documents that come back.
                          " 10x10 25x25"        // Of 15 documents, the longest.
                          " 5x5 5x5"
                          " 30x20 20x20 30x20"));
}

// A step of attention alone, with the heads of Llama 3 8B unless `head` says otherwise.
Plan attention_plan(const AttentionSpec& spec, const std::vector<AttentionInput>& inputs,
                    PlanOptions options = {}, int64_t seq = 4000, const Shape& head = {128, 128}) {
  const Graph graph;
  const auto parameter = [&](const char* name, const Shape& shape) {
    return graph.parameter(name, shape, init::normal(1));
  };
  AttentionTensors tensors{parameter("q", {2, seq, 32, head[0]}),
                           parameter("k", {2, seq, 8, head[0]}),
                           parameter("v", {2, seq, 8, head[1]})};
  const std::map<AttentionInput, TensorType> types = {
      {kStarts, {DType::kInt32, {2, seq}}},       {kQueryDocuments, {DType::kInt64, {2, seq}}},
      {kKeyDocuments, {DType::kInt64, {2, seq}}}, {kKeyMask, {DType::kBool, {2, seq}}},
      {kMask, {DType::kBool, {2, 1, seq, seq}}},  {kBias, {DType::kFloat32, {1, 32, seq, seq}}},
      {kSinks, {DType::kFloat32, {32}}}};
  for (const AttentionInput input : inputs) {
    const auto& [dtype, shape] = types.at(input);
    tensors[input] = graph.input(fmt::format("input{}", static_cast<int>(input)), shape, dtype);
  }
  options.optimizer = optim::SGD{};
  options.device = DeviceKind::kCuda;
  options.precision = Precision::kBf16Mixed;
  return plan(ops::square(add_attention(tensors, spec)[0]).sum(), options);
}

// Expects the real cuDNN to take both calls of the plan in their workspace, and gives their
// masking.
std::vector<std::string> accepted_masking(const Plan& plan) {
  std::vector<Call> calls;
  add_cudnn_calls(plan, calls);
  EXPECT_THAT(refusals_of(calls), IsEmpty());
  std::vector<std::string> masking;
  masking.reserve(calls.size());
  for (const Call& call : calls) {
    masking.push_back(call.attrs.contains("masking") ? attr<std::string>(call.attrs, "masking")
                                                     : "band");
  }
  return masking;
}

TEST_F(CudnnMasks, AWindowIsABand) {
  EXPECT_THAT(accepted_masking(attention_plan({.causal = true, .window_left = 511}, {})),
              ElementsAre("band", "band"));
}

// tests/long/test_cudnn_compiles.py runs the sweeps, and has cuDNN compile its kernels for them.
TEST_F(CudnnMasks, SweepOfRaggedForms) {
  const std::vector<AttentionInput> documents = {kQueryDocuments, kKeyDocuments, kKeyMask};
  for (const Plan& each :
       {attention_plan({}, {kKeyMask}), attention_plan({.causal = true}, {kStarts}, {}, 1 << 17),
        attention_plan({.causal = true}, {kKeyMask}, {.deterministic = true}, 1000, {72, 72}),
        attention_plan({.causal = true, .window_left = 127}, {kStarts, kSinks}, {}, 999, {64, 64}),
        attention_plan({.causal = true, .softcap = 50}, {kKeyMask}, {}, 4096, {256, 256}),
        attention_plan({.window_left = 64, .window_right = 64}, documents, {}, 777, {192, 128})}) {
    EXPECT_THAT(accepted_masking(each), ElementsAre("ragged", "ragged"));
  }
}

TEST_F(CudnnMasks, SweepOfDenseBiases) {
  EXPECT_THAT(accepted_masking(attention_plan({}, {kMask, kSinks}, {}, 704)),
              ElementsAre("bias", "bias"));
  EXPECT_THAT(accepted_masking(attention_plan({.causal = true, .softcap = 30}, {kBias}, {}, 1024)),
              ElementsAre("bias", "bias"));
  EXPECT_THAT(
      accepted_masking(attention_plan({.causal = true}, {kStarts}, {.deterministic = true})),
      ElementsAre("ragged", "bias"));
}

TEST_F(CudnnMasks, SweepOfTheOldestRelease) {
  const ScopedVariable version("FAKE_GPU_CUDNN_VERSION", "91501");
  expect_right(Runner::kGpu, attention({.query = {2, 6, 2, 16},
                                        .inputs = drawn_masks({"AAaaaa", "aaaAAA"}, {kKeyMask})}));
  EXPECT_THAT(log_.take("cudnn sequences"),
              ElementsAre("cudnn sequences 4x4 6x3", "cudnn sequences 4x4 6x3"));
}

TEST(CudnnMemory, MasksAndWindowsAddLittleAtAnyLength) {
  for (const int64_t seq : {4000, 40000}) {
    const auto bytes = [&](const AttentionSpec& spec, const std::vector<AttentionInput>& inputs) {
      return static_cast<double>(attention_plan(spec, inputs, {}, seq).peak_bytes());
    };
    const double most = 1.25 * bytes({.causal = true}, {});
    EXPECT_LE(bytes({.causal = true}, {kKeyMask}), most);
    EXPECT_LE(bytes({.causal = true}, {kQueryDocuments, kKeyDocuments}), most);
    EXPECT_LE(bytes({.causal = true, .window_left = 511}, {kStarts}), most);
  }
}

TEST(CudnnMemory, WithNoRaggedSequencesALongSampleIsLeftToTheBlockwiseForm) {
  const Target ampere = make_target(DeviceKind::kCuda, GpuFacts{.architecture = 80});
  AttentionSpec spec{.causal = true};
  spec.set(kStarts);
  const auto why_not = [&](int64_t seq) {
    const TensorType heads{DType::kBFloat16, {1, seq, 32, 128}};
    return why_not_cudnn_attention(spec, {heads, heads, heads, {DType::kInt32, {1, seq}}}, ampere);
  };
  EXPECT_EQ(why_not(8192), "");
  EXPECT_THAT(why_not(1 << 17), ::testing::HasSubstr("would need a dense bias"));
}

}  // namespace
}  // namespace shardwright::internal
