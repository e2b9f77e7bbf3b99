// Each form of attention on a GPU: as one call against the CPU's kernel, and as a planned step
// against the CPU's in float64. Each sample of a batch has masks of another kind.
#include <limits>
#include <random>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "runtime/exec/local_job.h"
#include "tests/cuda/library_calls.h"

namespace shardwright::internal {
namespace {

using enum AttentionInput;

Array attention_weights(const Shape& shape) {
  Array weights(DType::kFloat32, shape);
  std::mt19937 random(1);
  std::uniform_real_distribution<double> real(-1, 1);
  for (int64_t i = 0; i < weights.size(); ++i) weights.set(i, real(random));
  return weights;
}

class AttentionCall : public OnRunner {
 protected:
  // 100 tokens, which end within a tile.
  static void check(AttentionForm form, const std::vector<AttentionInput>& masks) {
    form.query = {12, 100, 2, form.query.empty() ? 16 : form.query[0]};
    form.inputs.merge(drawn_masks(samples_of_every_kind(), masks, 5));
    expect_right(GetParam(), attention(form));
  }
};
INSTANTIATE_TEST_SUITE_P(, AttentionCall, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(AttentionCall, CausalWithDocumentsAndPadding) {
  check({}, {kQueryDocuments, kKeyDocuments, kKeyMask});
}

TEST_P(AttentionCall, WithAMaskABiasAndSinks) {
  expect_right(
      GetParam(),
      attention({.query = {2, 14, 2, 8},
                 .inputs = {{kMask, random_attention_mask({2, 1, 14, 14})},
                            {kBias, random_attention_bias(DType::kFloat32, {1, 2, 14, 14})},
                            {kSinks, attention_weights({2})}}}));
}

TEST_P(AttentionCall, WithOnlyABand) {
  for (const AttentionForm& form : std::vector<AttentionForm>{
           {.query = {2, 150, 4, 32}, .kv_heads = 2, .spec = {.window_left = 20}},
           {.query = {1, 70, 2, 16},
           .causal = false,
           .spec = {.window_left = 9, .window_right = 4}},
           {.query = {1, 70, 2, 16}, .causal = false, .spec = {.window_left = 0}},
           {.query = {1, 30, 2, 16}, .keys = 70, .spec = {.window_left = 9, .query_offset = 40}},
           {.query = {1, 30, 2, 16}, .keys = 70, .spec = {.query_offset = 25, .key_offset = 5}},
           {.query = {1, 70, 2, 16}, .keys = 30},
           {.query = {1, 70, 2, 48}, .value_width = 32},
           {.query = {1, 70, 2, 16}, .spec = {.window_left = 30, .softcap = 1.5}},
           {.query = {1, 70, 2, 16}, .inputs = {{kSinks, attention_weights({2})}}}}) {
    expect_right(GetParam(), attention(form));
  }
}

TEST_P(AttentionCall, SweepOfRaggedForms) {
  const std::vector<AttentionInput> documents = {kQueryDocuments, kKeyDocuments, kKeyMask};
  check({.kv_heads = 2}, {kKeyMask});
  check({.causal = false}, {kKeyMask});
  check({.causal = false, .value_width = 32}, documents);
  check({.causal = false, .spec = {.window_left = 12, .window_right = 7}}, documents);
  check({.spec = {.window_left = 12, .softcap = 1.5}}, {kStarts, kKeyMask});
  check({.query = {128}, .inputs = {{kSinks, attention_weights({2})}}}, {kStarts});
  check({.causal = false}, {kStarts});
}

TEST_P(AttentionCall, SweepOfRandomMasks) {
  std::mt19937 random(4);
  std::vector<std::string> samples(120);
  for (size_t k = 0; k < samples.size(); ++k) {
    while (samples[k].size() < 30)
      samples[k].append(1 + random() % (1 + k % 12), "aabcdeAB"[random() % 8]);
    samples[k].resize(30);
  }
  for (const AttentionSpec& spec : std::vector<AttentionSpec>{{},
                                                              {.causal = true, .window_left = 3},
                                                              {.window_left = 0, .window_right = 2},
                                                              {.window_right = 2}}) {
    expect_right(
        GetParam(),
        attention({.query = {120, 30, 1, 16},
                   .causal = spec.causal,
                   .spec = spec,
                   .inputs = drawn_masks(samples, {kQueryDocuments, kKeyDocuments, kKeyMask})}));
  }
}

TEST_P(AttentionCall, SweepOfStartsThatAreNoDocuments) {
  Array starts(DType::kInt64, {4, 90});
  for (int64_t t = 0; t < 90; ++t) {
    const std::array<int64_t, 4> each = {t - 10, t * 37 % 101 - 5, t % 30 == 7 ? t : 0,
                                         t < 40 ? int64_t{1} << 40 : 50};
    for (int64_t sample = 0; sample < 4; ++sample)
      starts.set(sample * 90 + t, static_cast<double>(each[sample]));
  }
  expect_right(GetParam(), attention({.query = {4, 90, 2, 16}, .inputs = {{kStarts, starts}}}));
}

TEST_P(AttentionCall, SweepOfBatchesWithNothingForCudnn) {
  expect_right(GetParam(), attention({.query = {2, 6, 2, 16},
                                      .inputs = drawn_masks({"AAAAAA", "AAAAAa"}, {kKeyMask})}));
}

TEST_P(AttentionCall, SweepOfUnequalLengths) {
  AttentionArrays inputs = drawn_masks({"aabbbbccC", "AAAbbbaac"}, {kKeyDocuments, kKeyMask}, 10);
  inputs.merge(drawn_masks({"abbcd", "bbbca"}, {kQueryDocuments}, 7));
  expect_right(GetParam(),
               attention({.query = {2, 35, 2, 16}, .causal = false, .keys = 90, .inputs = inputs}));
  // More tokens than a block has threads, and queries whose window is past the last key.
  expect_right(GetParam(), attention({.query = {1, 1300, 1, 16},
                                      .keys = 1100,
                                      .spec = {.window_left = 40},
                                      .inputs = drawn_masks({"Aaaaaaaaaaa"}, {kKeyMask}, 100)}));
}

TEST_P(AttentionCall, SweepOfDenseBiases) {
  check({.masking = "bias"}, {kStarts, kKeyMask});
  check({.causal = false,
         .spec = {.softcap = 2},
         .inputs = {{kBias, random_attention_bias(DType::kBFloat16, {1, 1, 100, 100})}}},
        {});
  // A mask as transformers makes it, in which padding on the left has the lowest bias for all keys.
  Array lowest(DType::kFloat32, {1, 1, 100, 100});
  for (int64_t i = 0; i < lowest.size(); ++i)
    lowest.set(i, i % 100 < 30 || i % 100 > i / 100 ? std::numeric_limits<float>::lowest() : 0);
  check({.causal = false, .inputs = {{kBias, lowest}}}, {});
  check({.spec = {.window_left = 30, .key_offset = 20},
         .inputs = {{kMask, random_attention_mask({1, 2, 100, 100})}}},
        {kKeyMask});
}

// A step whose loss is the sum of the squares of one attention's result.
struct AttentionStep {
  AttentionSpec spec = {.causal = true};
  AttentionArrays inputs = {};  // Those of floats are parameters.
  Precision precision = Precision::kBf16Mixed;
  bool deterministic = false;
};

// The loss and the gradients. The heads are slices of one tensor, as one projection leaves them.
Arrays results_of(const AttentionStep& step, const PlanOptions& options,
                  const DeviceFactory& factory) {
  const Graph graph;
  const Tensor heads = graph.parameter("heads", attention_weights({12, 40, 4, 16}));
  AttentionTensors tensors{ops::narrow(heads, 2, 0, 2), ops::narrow(heads, 2, 2, 1),
                           ops::narrow(heads, 2, 3, 1)};
  Arrays feeds;
  for (const auto& [input, array] : step.inputs) {
    const std::string name = "input" + std::to_string(static_cast<int>(input));
    tensors[input] = is_float(array.dtype()) ? graph.parameter(name, array)
                                             : graph.input(name, array.shape(), array.dtype());
    if (!is_float(array.dtype())) feeds[name] = array;
  }
  LocalJob job(plan(ops::square(add_attention(tensors, step.spec)[0]).sum(), options), factory);
  // The last of three steps is replayed from a CUDA graph, on other masks than it was recorded
  // with.
  Arrays blank = feeds;
  for (auto& [name, array] : blank) array = Array(array.dtype(), array.shape());
  job.run(blank);
  job.run(blank);
  job.run(feeds);
  return job.read(PortKind::kGradient);
}

class AttentionInAStep : public OnRunner {
 protected:
  static void check(const AttentionStep& step) {
    const optim::SGD still{.lr = 0.0};
    const Arrays expected =
        results_of(step, {.optimizer = still, .precision = Precision::kFp64}, {});
    const Arrays actual = results_of(step,
                                     {.optimizer = still,
                                      .device = DeviceKind::kCuda,
                                      .precision = step.precision,
                                      .deterministic = step.deterministic},
                                     [] { return make_device(GetParam()); });
    for (const auto& [name, gradient] : expected) {
      EXPECT_LE(relative_error(actual.at(name), gradient),
                step.precision == Precision::kBf16Mixed ? 3e-2 : 1e-5)
          << name;
    }
  }

  static AttentionArrays masks(const std::vector<AttentionInput>& wanted) {
    return drawn_masks(samples_of_every_kind(), wanted, 2);
  }
};
INSTANTIATE_TEST_SUITE_P(, AttentionInAStep, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(AttentionInAStep, WithDropoutAndPadding) {
  check({.spec = {.causal = true, .dropout_p = 0.25}, .inputs = masks({kKeyMask})});
}

TEST_P(AttentionInAStep, SweepOfFusedForms) {
  AttentionArrays inputs = masks({kQueryDocuments, kKeyDocuments, kKeyMask});
  check({.inputs = inputs, .deterministic = true});
  inputs[kSinks] = attention_weights({2});
  check({.spec = {.causal = true, .window_left = 9}, .inputs = inputs});
  check({.spec = {.softcap = 1}, .inputs = {{kMask, random_attention_mask({12, 1, 40, 40})}}});
}

TEST_P(AttentionInAStep, SweepOfBlockwiseForms) {
  AttentionArrays inputs = masks({kStarts, kKeyMask});
  inputs[kSinks] = attention_weights({2});
  check({.spec = {.causal = true, .window_left = 9, .softcap = 1},
         .inputs = inputs,
         .precision = Precision::kFp32});
  inputs = masks({kKeyMask});
  inputs[kBias] = attention_weights({1, 2, 40, 40});
  check({.spec = {}, .inputs = inputs});
}

}  // namespace
}  // namespace shardwright::internal
