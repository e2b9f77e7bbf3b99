// Attention at sizes that take several blocks, its dropout, and the memory that its plans need. The
// oracle compares each of its forms with PyTorch.
#include "core/op/op.h"
#include "kernels/library/blockwise_attention.h"
#include "models/language_model.h"
#include "tests/arrays.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using internal::PortKind;
using ops::AttentionOptions;

// q, k and v are parameters, so that their gradients can be compared.
struct AttentionCase {
  AttentionCase(int64_t batch, int64_t queries, int64_t keys)
      : q(weight("q", {batch, queries, 4, 3})),
        k(weight("k", {batch, keys, 2, 3})),
        v(weight("v", {batch, keys, 2, 2})) {}

  Tensor weight(const std::string& name, const Shape& shape) {
    return graph.parameter(name, random_array(shape, ++draws));
  }
  Tensor ids(const Shape& shape, int64_t count) {
    return graph.constant(random_ids(shape, count, ++draws));
  }

  // The result, and every gradient.
  Arrays run(const Tensor& y, PlanOptions options) const {
    options.optimizer = optim::SGD{};
    internal::LocalJob job(plan({ops::sin(y).sum(), y}, options), make_device);
    job.run({}, false);
    Arrays results = job.read(PortKind::kGradient);
    results["y"] = job.read(PortKind::kOutput).at(internal::output_name(1));
    return results;
  }

  internal::DeviceFactory make_device;  // By default the CPU, which compiles its kernels.
  Graph graph;
  uint64_t draws = 0;
  Tensor q;
  Tensor k;
  Tensor v;
};

void expect_same_results(const Arrays& actual, const Arrays& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, array] : expected) {
    EXPECT_THAT(actual.at(name).values(),
                ::testing::Pointwise(::testing::DoubleNear(1e-11), array.values()))
        << name;
  }
}

void expect_blocks_match_the_kernel(const AttentionCase& c, const AttentionOptions& options) {
  const Tensor y = ops::attention(c.q, c.k, c.v, options);
  expect_same_results(c.run(y, {.fused_attention = false}), c.run(y, {}));
}

TEST(BlockwiseAttention, MatchesTheKernelOverSeveralBlocksOfQueries) {
  AttentionCase c(2, 300, 333);
  // The first block sees no key at all.
  expect_blocks_match_the_kernel(c, {.causal = true,
                                     .dropout_p = 0.2,
                                     .window = 70,
                                     .key_offset = 140,
                                     .softcap = 2,
                                     .bias = c.weight("bias", {4, 300, 333}),
                                     .key_mask = c.ids({2, 333}, 4),
                                     .documents = c.ids({2, 300}, 2),
                                     .key_documents = c.ids({2, 333}, 2),
                                     .starts = c.ids({2, 300}, 150),
                                     .sinks = c.weight("sinks", {4})});
  // The last block's band lies past the keys.
  expect_blocks_match_the_kernel(c, {.window_left = 20,
                                     .window_right = 9,
                                     .query_offset = 101,
                                     .mask = c.ids({2, 1, 300, 333}, 3) > 0});
}

TEST(BlockwiseAttention, MatchesTheKernelWhereABlockHasOneSampleAndKeyHead) {
  constexpr int64_t kKeys = 8200;
  const internal::AttentionBlocks blocks(
      {}, internal::BlockwiseSizes::of_heads({2, 130, 4, 3}, {2, kKeys, 2, 2}));
  ASSERT_EQ(blocks.samples * blocks.key_heads, 1);
  AttentionCase c(2, 130, kKeys);
  expect_blocks_match_the_kernel(c, {.dropout_p = 0.1,
                                     .bias = c.weight("bias", {4, 1, kKeys}),
                                     .key_mask = c.ids({2, kKeys}, 4),
                                     .sinks = c.weight("sinks", {4})});
}

TEST(BlockwiseAttention, MeetsLittleMoreThanTheBand) {
  const internal::BlockwiseSizes sizes =
      internal::BlockwiseSizes::of_heads({1, 8192, 8, 64}, {1, 8192, 8, 64});
  const auto scores = [&](const internal::AttentionSpec& spec) {
    int64_t count = 0;
    for (const auto& [queries, keys] : internal::AttentionBlocks(spec, sizes).rows)
      count += queries.size() * keys.size();
    return count;
  };
  EXPECT_LE(scores({.causal = true}), int64_t{8192} * 8192 * 9 / 16);
  EXPECT_LE(scores({.causal = true, .window_left = 511}), 8192 * (512 + 128));
}

TEST(AttentionDropout, HasTheBitsOfTheDropoutOp) {
  AttentionCase c(3, 5, 7);
  c.make_device = internal::make_reference_device;
  const Tensor y = ops::attention(c.q, c.k, c.v, {.scale = 0.5, .dropout_p = 0.3});
  const Tensor scores = ops::einsum("bshd,bthd->bhst", {c.q, ops::repeat_interleave(c.k, 2, 2)});
  const Tensor weights = ops::dropout(ops::softmax(scores * 0.5), 0.3);
  const Tensor plain = ops::einsum("bhst,bthd->bshd", {weights, ops::repeat_interleave(c.v, 2, 2)});
  // Each node has a random key of its own, so these two are given the same.
  internal::Ir& ir = *internal::TensorAccess::ir(y);
  const auto key_of = [&](const Tensor& x) -> uint64_t& {
    return ir.nodes[ir.values[internal::TensorAccess::value(x)].node].origin.key;
  };
  key_of(weights) = key_of(y);

  const Arrays expected = c.run(plain, {});
  expect_same_results(c.run(y, {}), expected);
  expect_same_results(c.run(y, {.fused_attention = false}), expected);
  expect_same_results(c.run(y, {.expansions = {{"dnn", "pure"}}}), expected);
  // Samples, key heads and queries are each sharded, two of them unevenly.
  y.primitive().shard({{2, 2, 2, 1}, {2, 1, 2, 1}, {2, 1, 2, 1}});
  expect_same_results(c.run(y, {.devices = 8}), expected);
}

PlanOptions on_an_h100(Precision precision = Precision::kBf16Mixed) {
  return {.optimizer = optim::AdamW{}, .device = DeviceKind::kCuda, .precision = precision};
}

double peak_of(const models::Config& config) {
  return static_cast<double>(plan(models::build(config).loss, on_an_h100()).peak_bytes());
}

TEST(AttentionMemory, DropoutDocumentsAndWindowsAddAQuarterAtMost) {
  models::Config gpt2 = models::preset("gpt2-124m");
  const double plain_gpt2 = peak_of(gpt2);
  gpt2.embedding_dropout = gpt2.attention_dropout = gpt2.residual_dropout = 0.1;
  EXPECT_LE(peak_of(gpt2), 1.25 * plain_gpt2);

  // With few layers and a small vocabulary, nothing else hides what attention takes.
  models::Config llama = models::preset("llama3-8b");
  llama.layers = 2;
  llama.vocab = 256;
  llama.batch = 1;
  llama.seq = 128 * 1024;
  const double plain_llama = peak_of(llama);
  llama.packed = true;
  EXPECT_LE(peak_of(llama), 1.25 * plain_llama);
  llama.windows = {4096, 0};
  EXPECT_LE(peak_of(llama), 1.25 * plain_llama);
  llama.attention_dropout = 0.1;
  EXPECT_LE(peak_of(llama), 1.25 * plain_llama);
}

TEST(AttentionMemory, IsLinearInTheSequenceWithNoMoreCalls) {
  const auto planned = [](int64_t seq, Precision precision, double dropout) {
    const Graph graph;
    const Tensor x = graph.parameter("x", {2, seq, 8, 64}, init::normal(1));
    const Tensor seen = graph.input("seen", {2, 1, 1, seq}, DType::kBool);
    return plan(ops::attention(x, x, x, seen, true, 0, dropout).mean(), on_an_h100(precision));
  };
  for (const auto& [precision, dropout] : {std::pair(Precision::kFp32, 0.0),
                                           {Precision::kBf16Mixed, 0.0},
                                           {Precision::kBf16Mixed, 0.1}}) {
    const Plan shorter = planned(8192, precision, dropout);
    const Plan longer = planned(81920, precision, dropout);
    EXPECT_LE(longer.peak_bytes(), 11 * shorter.peak_bytes());
    EXPECT_LE(data_of(longer).program_of(0).calls.size(),
              data_of(shorter).program_of(0).calls.size() + 2);
  }
}

}  // namespace
}  // namespace shardwright::testing
