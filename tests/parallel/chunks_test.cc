// A large head and its loss, taken a chunk of rows at a time.
#include <cmath>
#include <cstdlib>
#include <functional>

#include "models/language_model.h"
#include "tests/arrays.h"
#include "tests/parallel/dice.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using internal::HeadChunkLimits;
using internal::PortKind;

constexpr HeadChunkLimits kTinyChunks{.least_rows = 2, .least_bytes = 1, .least_columns = 8};

// The same plan, for a device on which a chunk of any size is fast.
Plan in_tiny_chunks(const Plan& whole, bool skips = true) {
  const internal::Planned& planned = internal::PlanAccess::get(whole);
  internal::Planned request{
      .options = planned.options, .graph = planned.graph, .outputs = planned.outputs};
  request.chunk_limits = kTinyChunks;
  if (!skips) request.chunk_limits->least_flops_to_skip = INT64_MAX;
  return internal::fulfil(std::move(request));
}

int64_t matmul_flops_of(const Plan& plan) {
  int64_t flops = 0;
  for (int rank = 0; rank < plan.devices(); ++rank)
    flops += internal::cost_of(data_of(plan), rank).matrix_flops;
  return flops;
}

int64_t largest_buffer_of(const Plan& plan) {
  int64_t largest = 0;
  for (int rank = 0; rank < plan.devices(); ++rank) {
    for (const internal::Allocation& buffer : data_of(plan).program_of(rank).buffers)
      largest = std::max(largest, buffer.bytes);
  }
  return largest;
}

void expect_same_step(const FirstStep& actual, const FirstStep& expected) {
  EXPECT_NEAR(actual.loss(), expected.loss(), 1e-11);
  for (const auto& [name, gradient] : expected.gradients) {
    EXPECT_THAT(actual.gradients.at(name).values(),
                ::testing::Pointwise(::testing::DoubleNear(1e-11), gradient.values()))
        << name;
  }
}

struct HeadSizes {
  int64_t batch = 0;
  int64_t seq = 0;
  int64_t width = 0;
  int64_t classes = 0;
};

struct HeadLayout {
  std::string name;
  PlanOptions options = {};
  int64_t vocabulary_shards = 1;
  int last_stage = 0;

  // Into how many parts the ranks and the micro-batches divide the logits.
  int64_t shards() const { return options.devices / (last_stage + 1) * options.num_micro_batches; }
};

std::vector<HeadLayout> head_layouts() {
  return {
      {"one device"},
      {"dp", {.devices = 2}},
      {"micro-batches", {.num_micro_batches = 2}},
      {"vocabulary", {.devices = 2}, 2},
      {"dp, vocabulary, zero 1", {.devices = 4, .zero = 1}, 2},
      {"zero 2", {.devices = 2, .num_micro_batches = 2, .zero = 2}},
      {"zero 3", {.devices = 2, .zero = 3}},
      {"zero 3, micro-batches", {.devices = 2, .num_micro_batches = 2, .zero = 3}},
      {"zero bubble",
       {.devices = 2, .num_micro_batches = 2, .pipeline_schedule = PipelineSchedule::kZeroBubble},
       1,
       1}};
}

// An embedding, and the heads that the losses below are made of.
struct Heads {
  Heads(const HeadSizes& sizes, const HeadLayout& layout)
      : sizes(sizes),
        layout(layout),
        table(weight("table", {sizes.classes, sizes.width})),
        labels(graph.input("labels", {sizes.batch, sizes.seq}, DType::kInt32)),
        ids(graph.input("ids", {sizes.batch, sizes.seq}, DType::kInt32)),
        hidden(ops::Tanh().set_stage(0)(ops::embedding(ids, table))) {}

  Tensor weight(const std::string& name, const Shape& shape, bool trainable = true) const {
    return graph.parameter(name, shape, init::normal(1), trainable);
  }

  Tensor times(const Tensor& x, const Tensor& w) const {
    const int64_t replicas =
        layout.options.devices / (layout.last_stage + 1) / layout.vocabulary_shards;
    return ops::MatMul(false, true)
        .shard({{replicas, 1, 1}, {layout.vocabulary_shards, 1}})
        .set_stage(layout.last_stage)(x, w);
  }

  Tensor logits(const std::string& name = "head", bool trainable = true) const {
    return times(hidden, weight(name, {sizes.classes, sizes.width}, trainable));
  }

  Tensor frozen_logits() const { return logits("teacher", false).detach(); }

  // The log-probability of each token of `ids`.
  Tensor picked(const Tensor& scores) const {
    return ops::gather_elements(ops::log_softmax(scores), ops::expand_dims(ids, -1), -1).sum({-1});
  }

  Tensor shifted(const Tensor& x, int64_t start) const {
    return ops::narrow(x, 1, start, sizes.seq - 1);
  }

  // Two labels of three are ignored.
  Arrays feeds() const {
    Array targets = random_ids({sizes.batch, sizes.seq}, sizes.classes, 1);
    const Array lots = random_ids(targets.shape(), 3, 2);
    for (int64_t i = 0; i < targets.size(); ++i) {
      if (lots.get(i) > 0) targets.set(i, -100);
    }
    return {{"labels", targets}, {"ids", random_ids(targets.shape(), sizes.classes, 3)}};
  }

  HeadSizes sizes;
  HeadLayout layout;
  Graph graph;
  Tensor table;
  Tensor labels;
  Tensor ids;
  Tensor hidden;
};

struct HeadLoss {
  std::string name;
  std::function<Tensor(const Heads&)> build;
  bool recomputes = false;
};

std::vector<HeadLoss> head_losses() {
  using H = const Heads&;
  return {{"plain", [](H h) { return ops::cross_entropy(h.logits(), h.labels); }},
          {"tied", [](H h) { return ops::cross_entropy(h.times(h.hidden, h.table), h.labels); }},
          {"biased and smoothed",
           [](H h) {
             const Tensor logits = h.logits() + h.weight("bias", {h.sizes.classes});
             return ops::cross_entropy(logits, h.labels, -100, "mean", 0.1);
           }},
          {"frozen, with an adapter",
           [](H h) {
             const Tensor low = ops::linear(h.hidden, h.weight("a", {2, h.sizes.width}));
             const Tensor more = h.times(low, h.weight("b", {h.sizes.classes, 2}));
             return ops::cross_entropy(h.logits("head", false) + more * 0.5, h.labels);
           }},
          {"capped, with a z-loss",
           [](H h) {
             const Tensor logits = ops::tanh(h.logits() / 3) * 3;
             return ops::cross_entropy(logits, h.labels) +
                    ops::square(ops::logsumexp(logits, {-1})).mean() * 0.1;
           }},
          {"cast, sliced and flattened",
           [](H h) {
             const Tensor logits = h.shifted(h.logits().astype(DType::kFloat32), 0);
             return ops::cross_entropy(logits.reshape({-1, h.sizes.classes}),
                                       h.shifted(h.labels, 1).reshape({-1}));
           }},
          {"gathered", [](H h) { return -h.picked(h.logits()).mean(); }},
          {"distilled",
           [](H h) {
             const Tensor teacher = ops::log_softmax(h.frozen_logits());
             return (ops::exp(teacher) * (teacher - ops::log_softmax(h.logits()))).sum({-1}).mean();
           }},
          {"dpo",
           [](H h) {
             const Tensor margin =
                 h.picked(h.logits()).sum({1}) - h.picked(h.frozen_logits()).sum({1});
             return -ops::log_sigmoid(margin * 0.1).mean();
           },
           true},
          {"a cross-entropy for each sequence",
           [](H h) {
             return ops::tanh(ops::cross_entropy(h.logits(), h.labels, -100, "none").mean({1}) / 4)
                 .mean();
           },
           true}};
}

Plan plan_head(const HeadLoss& loss, const Heads& heads, PlanOptions options) {
  options.optimizer = optim::SGD{};
  options.devices = heads.layout.options.devices;
  options.num_micro_batches = heads.layout.options.num_micro_batches;
  options.zero = heads.layout.options.zero;
  options.pipeline_schedule = heads.layout.options.pipeline_schedule;
  return plan(loss.build(heads), options);
}

const PlanOptions kExactly{.device = DeviceKind::kCpu, .precision = Precision::kFp64};

Arrays feeds_of(const Plan& plan, const Heads& heads) {
  Arrays feeds = heads.feeds();
  const auto& inputs = internal::PlanAccess::get(plan).inputs;
  std::erase_if(feeds, [&](const auto& feed) { return !inputs.contains(feed.first); });
  return feeds;
}

// The batch and the vocabulary divide unevenly, and the last chunk is short.
TEST(Chunks, ChangeNoValueOrGradient) {
  constexpr HeadSizes kSizes{5, 11, 3, 45};
  for (const HeadLoss& loss : head_losses()) {
    const Heads alone(kSizes, head_layouts()[0]);
    const Plan whole = plan_head(loss, alone, kExactly);
    const FirstStep expected(whole, feeds_of(whole, alone));
    for (const HeadLayout& layout : head_layouts()) {
      SCOPED_TRACE(loss.name + ", " + layout.name);
      const Plan spread = plan_head(loss, Heads(kSizes, layout), kExactly);
      const Plan chunked = in_tiny_chunks(spread);
      expect_same_step(FirstStep(chunked, feeds_of(chunked, alone)), expected);
      EXPECT_LT(largest_buffer_of(chunked), largest_buffer_of(spread));
      if (!loss.recomputes) {
        EXPECT_LE(matmul_flops_of(chunked), matmul_flops_of(spread));
      }
    }
  }
}

// An ignored row's loss is 0, but what the user makes of that need not be.
TEST(Chunks, KeepFunctionsOfIgnoredRowsAndPartsOfSplitLogits) {
  using H = const Heads&;
  const auto each = [](H h) { return ops::cross_entropy(h.logits(), h.labels, -100, "none"); };
  const std::vector<HeadLoss> losses = {
      {"probability", [&](H h) { return ops::exp(-each(h)).mean(); }},
      {"predicted",
       [&](H h) { return ops::square(each(h) - h.weight("guess", {h.sizes.seq})).mean(); }},
      {"split", [](H h) {
         const std::vector<Tensor> parts = ops::chunk(h.logits(), 2, 1);
         return ops::square(parts[0]).mean() - ops::logsumexp(parts[1], {-1}).mean();
       }}};
  for (const HeadLoss& loss : losses) {
    for (const HeadLayout& layout : {head_layouts()[0], head_layouts()[4]}) {
      SCOPED_TRACE(loss.name + ", " + layout.name);
      const Heads heads({4, 8, 3, 40}, layout);
      const Plan whole = plan_head(loss, heads, kExactly);
      const Arrays feeds = feeds_of(whole, heads);
      expect_same_step(FirstStep(in_tiny_chunks(whole), feeds), FirstStep(whole, feeds));
    }
  }
}

// Something that a user might do to logits. Not all of these work row by row.
Tensor changed_at_random(const Tensor& x, const Heads& h, Dice& dice) {
  const auto name = [&] { return "p" + std::to_string(dice.seed()); };
  const int64_t classes = x.shape().back();
  switch (dice.between(0, 13)) {
    case 0:
      return x + h.weight(name(), {classes});
    case 1:
      return ops::Tanh().recompute(dice.chance(50))(x) * h.weight(name(), {1});
    case 2:
      return ops::log_softmax(x);
    case 3:
      return x - ops::logsumexp(x, {-1}, true);
    case 4:
      return x.shape()[1] > 2 ? ops::narrow(x, 1, dice.between(0, 1), x.shape()[1] - 1) : x;
    case 5:
      return ops::narrow(x, -1, 1, classes - 1);
    case 6:
      return x.shape() == h.logits(name()).shape() ? x * ops::softmax(h.logits(name())) : x;
    case 7:
      return ops::transpose(ops::sin(ops::transpose(x, {0, 2, 1})), {0, 2, 1});
    case 8:
      return ops::sin(x.reshape({-1, classes})).reshape(x.shape());
    case 9:
      return x * ops::tanh(x.mean({-1}, true).mean({1}, true));
    case 10:
      return x * h.weight(name(), {x.shape()[1], 1});
    case 11:
      return ops::dropout(x, 0.25);
    case 12:
      return ops::Identity().shard({{1, 1, 1}})(x);
    default:
      return x;
  }
}

Tensor reduced_at_random(const Tensor& x, const Heads& h, Dice& dice) {
  const Tensor labels = ops::narrow(h.labels, 1, 0, x.shape()[1]);
  const Tensor targets = ops::minimum(labels, x.shape().back() - 1);
  switch (dice.between(0, 6)) {
    case 0:
      return ops::square(x).mean();
    case 1:
      return ops::logsumexp(x, {-1}).mean() + x.max({0, 1}).detach().mean();
    case 2:
      return ops::tanh(ops::cross_entropy(x, targets, -100, "none").mean({1}) / 9).sum();
    case 3:
      return ops::cross_entropy(x, ops::argmax(x, -1), -100, "sum") / 9;
    case 4:
      return ops::CrossEntropy().recompute()(x, targets);
    default:
      return ops::cross_entropy(x, targets, -100, "mean", dice.chance(50) ? 0.2 : 0);
  }
}

// Some ranks and micro-batches have no rows at all.
TEST(Chunks, ChangeNothingInRandomLossesAndLayouts) {
  const char* setting = std::getenv("SHARDWRIGHT_CASES");
  const uint64_t cases = setting == nullptr ? 50 : std::stoull(setting);
  uint64_t smaller = 0;
  for (uint64_t seed = 0; seed < cases; ++seed) {
    SCOPED_TRACE(::testing::Message() << "case " << seed);
    Dice dice(seed);
    HeadLayout layout{.vocabulary_shards = dice.between(1, 3),
                      .last_stage = static_cast<int>(dice.between(0, 1))};
    layout.options = {
        .devices = static_cast<int>(dice.between(1, 2) * layout.vocabulary_shards) *
                   (layout.last_stage + 1),
        .num_micro_batches = static_cast<int>(dice.between(1, 3)),
        .pipeline_schedule = dice.pick<PipelineSchedule>(
            {PipelineSchedule::kGPipe, PipelineSchedule::kOneFOneB, PipelineSchedule::kZeroBubble}),
        .zero = static_cast<int>(dice.between(0, 3))};
    const Heads heads({dice.between(1, 5), dice.between(5, 9), 2, dice.between(20, 30)}, layout);
    const auto build = [&](const Heads& h) {
      Tensor x = dice.chance(30) ? h.times(h.hidden, h.table) : h.logits();
      if (dice.chance(15)) x.primitive().recompute();
      for (int64_t left = dice.between(0, 3); left > 0; --left) x = changed_at_random(x, h, dice);
      const Tensor loss = reduced_at_random(x, h, dice);
      return dice.chance(25)
                 ? loss + reduced_at_random(dice.chance(50) ? x : h.logits("second"), h, dice)
                 : loss;
    };
    const Plan spread = plan_head({"", build}, heads, kExactly);
    const Plan chunked = in_tiny_chunks(spread, dice.chance(70));
    const Arrays feeds = feeds_of(spread, heads);
    expect_same_step(FirstStep(chunked, feeds), FirstStep(spread, feeds));
    smaller += largest_buffer_of(chunked) < largest_buffer_of(spread) ? 1 : 0;
  }
  EXPECT_GT(smaller, cases / 3);
}

// A rank's whole arena is smaller than its share of the logits would be in bfloat16 alone.
TEST(Chunks, KeepEachLossSmallerThanItsLogits) {
  constexpr HeadSizes kSizes{128, 4096, 512, 65536};
  for (const HeadLoss& loss : head_losses()) {
    for (const HeadLayout& layout : head_layouts()) {
      SCOPED_TRACE(loss.name + ", " + layout.name);
      const Plan step =
          plan_head(loss, Heads(kSizes, layout),
                    {.device = DeviceKind::kCuda, .precision = Precision::kBf16Mixed});
      EXPECT_LT(step.peak_bytes(),
                kSizes.batch * kSizes.seq * kSizes.classes * 2 / layout.shards());
      for (const SlowPath& path : step.slow_paths()) EXPECT_NE(path.kind, "whole_logits");
    }
  }
}

TEST(Chunks, AddOneMatmulWhereTheGradientNeedsAllRows) {
  constexpr HeadSizes kSizes{4, 8, 3, 40};
  const Plan whole = plan_head(head_losses().back(), Heads(kSizes, head_layouts()[0]), kExactly);
  constexpr int64_t kOneMatmul = 2 * kSizes.batch * kSizes.seq * kSizes.width * kSizes.classes;
  EXPECT_EQ(matmul_flops_of(whole), 3 * kOneMatmul);
  EXPECT_EQ(matmul_flops_of(in_tiny_chunks(whole)), 4 * kOneMatmul);
}

TEST(Chunks, ServeOneShortSequenceOfALargeVocabulary) {
  constexpr HeadSizes kSizes{1, 2048, 4096, 128256};
  for (const DeviceKind device : {DeviceKind::kCuda, DeviceKind::kCpu}) {
    const Graph graph;
    const Tensor x = graph.input("x", {kSizes.batch, kSizes.seq, kSizes.width});
    const Tensor w = graph.parameter("w", {kSizes.classes, kSizes.width}, init::zeros());
    const Tensor labels = graph.input("labels", {kSizes.batch, kSizes.seq}, DType::kInt32);
    const Plan forward = plan(ops::cross_entropy(ops::linear(x, w), labels), {.device = device});
    EXPECT_LT(forward.peak_bytes() - kSizes.classes * kSizes.width * 4,
              0.6 * kSizes.seq * kSizes.classes * 4);
  }
}

TEST(Chunks, AreSkippedIfAllTheirTargetsAreIgnored) {
  constexpr HeadSizes kSizes{4, 8, 3, 40};  // Eight chunks of four rows.
  const Heads heads(kSizes, head_layouts()[0]);
  const Plan whole = plan_head(head_losses()[2], heads, kExactly);
  const Plan chunked = in_tiny_chunks(whole);
  for (const int64_t wanted : {0, 1, 4, 5, 17, 32}) {
    Arrays feeds = heads.feeds();
    for (int64_t i = 0; i < 32; ++i) feeds.at("labels").set(i * 7 % 32, i < wanted ? i : -100);
    const FirstStep step(chunked, feeds);
    expect_same_step(step, FirstStep(whole, feeds));
    const int64_t rows_run = std::max<int64_t>((wanted + 3) / 4, 1) * 4;
    EXPECT_EQ(step.stats[0].matrix_flops, 6 * rows_run * kSizes.width * kSizes.classes);
  }
}

TEST(Chunks, ServeALanguageModelInEachLayout) {
  for (const char* preset : {"gpt2-mini", "llama-mini"}) {
    models::Config config = models::preset(preset);
    config.layers = config.heads = config.kv_heads = 2;
    config.width = config.ffn = 4;
    config.vocab = 70;
    config.seq = 8;
    config.batch = 4;
    const Arrays feeds = {{"tokens", random_ids({4, 8}, 70, 1)},
                          {"targets", random_ids({4, 8}, 70, 2)}};
    PlanOptions options = kExactly;
    options.optimizer = optim::SGD{};
    const FirstStep expected(plan(models::build(config).loss, options), feeds);
    for (const char* layout : {"tp=2,sp=1,recompute=selective", "dp=2,tp=2,zero=3,recompute=full",
                               "cp=2", "pp=2,tp=2,num_micro_batches=2,schedule=zero_bubble",
                               "dp=2,pp=2,num_micro_batches=2,schedule=gpipe,zero=3"}) {
      SCOPED_TRACE(std::string(preset) + " " + layout);
      options.parallel = layout;
      const Plan spread = plan(models::build(config).loss, options);
      const Plan chunked = in_tiny_chunks(spread, /*skips=*/false);
      expect_same_step(FirstStep(chunked, feeds), expected);
      EXPECT_EQ(matmul_flops_of(chunked), matmul_flops_of(spread));
      EXPECT_GT(data_of(chunked).program_of(chunked.devices() - 1).calls.size(),
                data_of(spread).program_of(spread.devices() - 1).calls.size());
    }
  }
}

TEST(Chunks, AreNotTakenOfLogitsThatAreNeededWhole) {
  constexpr HeadSizes kSizes{4, 1024, 4, 8192};
  const Heads heads(kSizes, head_layouts()[0]);
  const Tensor logits = heads.logits();
  const auto why_whole = [&](const std::vector<Tensor>& outputs) {
    const Plan step = plan(outputs, {.optimizer = optim::SGD{}, .device = DeviceKind::kCpu});
    EXPECT_GT(step.peak_bytes(), kSizes.batch * kSizes.seq * kSizes.classes * 4);
    const std::vector<SlowPath> paths = step.slow_paths();
    return paths.size() == 1 && paths[0].kind == "whole_logits" ? paths[0].why : "";
  };
  using ::testing::HasSubstr;
  EXPECT_THAT(why_whole({ops::cross_entropy(logits, heads.labels), logits}), HasSubstr("output"));
  EXPECT_THAT(why_whole({ops::cross_entropy(logits - logits.mean({0, 1}), heads.labels)}),
              HasSubstr("a reduction over other rows"));
  EXPECT_THAT(why_whole({ops::cross_entropy(logits - logits.mean({0}), heads.labels)}),
              HasSubstr("not taken one by one"));
}

}  // namespace
}  // namespace shardwright::testing
