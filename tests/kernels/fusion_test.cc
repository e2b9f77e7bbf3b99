// Which calls small graphs become. Every list is also run, and compared with the graph's nodes.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "core/graph/graph.h"
#include "core/ops/families.h"
#include "core/ops/ops.h"
#include "core/passes/passes.h"
#include "kernels/devices.h"
#include "kernels/library/attention.h"
#include "kernels/schedule/phases.h"
#include "tests/kernels/fusion_harness.h"

namespace shardwright::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

constexpr DType kBf16 = DType::kBFloat16;

class Fusion : public testing::Test {
 protected:
  // Unlike a user's input, it may be empty.
  Tensor input(const Shape& shape, DType dtype = DType::kFloat32) {
    return TensorAccess::make(ir_, ir_->append({.op = &builtin_op("Input")}, {{dtype, shape}})[0]);
  }
  Tensor weight(const Shape& shape) {
    return graph_.parameter(fmt::format("w{}", ir_->nodes.size()), shape, init::zeros());
  }
  Tensor transfer(const Tensor& x, int64_t number) {
    const Node node{&builtin_op("Transfer"), {{"transfer", number}}, values_of({x})};
    return tensors_of(ir_, ir_->append(node, {{x.dtype(), x.shape()}}))[0];
  }
  Tensors gradients(const Tensor& loss) {
    Tensors result;
    for (const Gradient& gradient : differentiate(ir_, TensorAccess::value(loss))) {
      result.push_back(TensorAccess::make(ir_, gradient.value));
    }
    return result;
  }
  // A loss whose gradient with respect to `y` comes out of a library call, as in a model.
  Tensor loss_of(const Tensor& y) {
    return (ops::matmul(y, input({y.shape().back(), 3})) * input({3})).sum();
  }
  void allow_empty_tensors() { ir_->origin = Origin(); }

  static CallList checked(const Tensors& outputs, const Target& target = {},
                          double tolerance = 1e-5) {
    const LocalGraph graph(outputs);
    CallList list = graph.fuse(target);
    SCOPED_TRACE(describe(list));
    expect_close(target.device == DeviceKind::kCuda ? graph.interpret_for_cuda(list)
                                                    : graph.run(list, *make_reference_device()),
                 graph.by_definition(), tolerance);
    return list;
  }

  Graph graph_;
  std::shared_ptr<Ir> ir_ = TensorAccess::ir(graph_.full({}, 0));
};

TEST_F(Fusion, TheExampleInTheHeaderIsTwoCalls) {
  const Tensor h = ops::matmul(input({3, 4}), ops::transpose(input({5, 4}), {1, 0})) + input({5});
  const Tensor y = ops::tanh(h);
  const CallList list = checked({y, (y * y).sum({1})});
  ASSERT_EQ(kinds_of(list), "matmul generated");
  EXPECT_EQ(list.calls[0].inputs.size(), 3);
  EXPECT_EQ(list.calls[1].outputs.size(), 2);
}

TEST_F(Fusion, PointwiseNodesAreOneFlatKernelAcrossReshapes) {
  const Tensor x = input({2, 3, 4});
  const Tensor sum = x + input({2, 3, 4});
  const CallList list = checked({sum, ops::tanh(sum.reshape({4, 1, 6})) * 2});
  ASSERT_EQ(kinds_of(list), "generated");
  EXPECT_THAT(list.calls[0].body.extents, ElementsAre(24));
  EXPECT_THAT(list.calls[0].inputs, SizeIs(2));
  EXPECT_THAT(list.calls[0].outputs, SizeIs(2));
}

TEST_F(Fusion, ResidualAndNormAreOneRowKernel) {
  const Tensor x = input({2, 3, 8}) + input({2, 3, 8});
  const CallList list = checked({x, ops::layer_norm(x, input({8}), input({8}))});
  ASSERT_EQ(kinds_of(list), "generated");
  EXPECT_THAT(list.calls[0].body.extents, ElementsAre(6, 8));
  EXPECT_THAT(list.calls[0].outputs, SizeIs(2));
}

TEST_F(Fusion, NormBackwardIsOneKernelAndKeepsOnlyRowStatistics) {
  const Tensor x = weight({6, 16});
  const Tensor scale = weight({16});
  const Tensor y = ops::layer_norm(x, scale, weight({16}));
  Tensors outputs = gradients(loss_of(y));
  const CallList list = checked(outputs);
  EXPECT_THAT(list.calls.back().outputs, SizeIs(3)) << describe(list);
  EXPECT_THAT(list.calls.back().body.extents, ElementsAre(6, 16));
}

TEST_F(Fusion, CrossEntropyAndItsGradientShareOnePassOverTheLogits) {
  const Tensor logits = weight({2, 3, 11});
  const Tensor targets = ops::abs(input({2, 3}, DType::kInt32));
  const Tensor loss = ops::cross_entropy(logits, targets);
  const CallList list = checked({loss, gradients(loss)[0]});
  const auto large = [](const Call& call) { return element_count(call.body.extents) == 66; };
  EXPECT_EQ(std::count_if(list.calls.begin(), list.calls.end(), large), 1) << describe(list);
}

TEST_F(Fusion, ScalarsFuseWithEachOtherButNotUnderABroadcast) {
  const Tensor x = input({4, 5});
  const Tensor factor = ops::minimum(1 / (ops::sqrt((x * x).sum()) + 1e-6), 1);
  const CallList list = checked({x * factor});
  ASSERT_EQ(kinds_of(list), "generated generated generated");
  EXPECT_THAT(list.calls[1].body.extents, IsEmpty());
}

TEST_F(Fusion, SlowTablesAreComputedOnceAndCheapOnesInPlace) {
  const Tensor x = input({7, 4});
  const Tensor steps = graph_.arange(4, DType::kFloat32);
  EXPECT_EQ(kinds_of(checked({x * ops::cos(steps)})), "generated generated");
  EXPECT_EQ(kinds_of(checked({x * (steps + 1)})), "generated");
}

TEST_F(Fusion, ACastToBfloat16RoundsThoughItIsNeverStored) {
  const Tensor x = input({64});
  const CallList list = checked({(x.astype(kBf16).astype(DType::kFloat32) - x) * 1000});
  EXPECT_EQ(kinds_of(list), "generated");
}

TEST_F(Fusion, CastsAroundRotaryAreInsideIt) {
  const Tensor x = input({2, 3, 2, 8}, kBf16).astype(DType::kFloat32);
  const Tensor y = ops::rotary(x, input({3, 4}), input({3, 4})).astype(kBf16);
  EXPECT_EQ(kinds_of(checked({y}, {}, 1e-2)), "generated");
}

TEST_F(Fusion, EqualLayersHaveEqualBodies) {
  Tensor x = input({4, 8});
  for (int layer = 0; layer < 2; ++layer) {
    x = ops::matmul(ops::softmax(x * graph_.arange(8, DType::kFloat32)), input({8, 8}));
  }
  const CallList list = LocalGraph({x}, /*shift=*/3).fuse();
  ASSERT_EQ(kinds_of(list), "generated matmul generated matmul") << describe(list);
  EXPECT_EQ(list.calls[0].body, list.calls[2].body);
  EXPECT_THAT(list.calls[0].arguments, SizeIs(1));
}

TEST_F(Fusion, ViewsOfAMatmulsOperandsAndResultAreStrides) {
  const Tensor x = ops::narrow(input({2, 3, 10}), 2, 4, 5);
  const Tensor y = ops::matmul(x, input({7, 5}).transpose()) + input({7});
  const CallList list = checked({y.reshape({42})});
  ASSERT_EQ(kinds_of(list), "matmul");
  EXPECT_THAT(list.calls[0].inputs[0].shape, ElementsAre(1, 6, 5));
  EXPECT_THAT(list.calls[0].inputs, SizeIs(3));
}

TEST_F(Fusion, AWeightGradientAddsToItsAccumulatorInsideTheMatmul) {
  const Tensor grad =
      general_matmul("bsk,bsn->kn", input({2, 3, 4}), input({2, 3, 5}), DType::kFloat32);
  apply("Accumulate", {input({4, 5}), grad}, {{"combiner", int64_t{0}}});
  const CallList list = checked({input({1})});
  ASSERT_EQ(kinds_of(list), "matmul");
  EXPECT_TRUE(attr<bool>(list.calls[0].attrs, "accumulate"));
  EXPECT_THAT(list.calls[0].inputs[0].shape, ElementsAre(1, 4, 6));
}

TEST_F(Fusion, OnlySumsOfAMatmulThatNothingElseReadsAreFolded) {
  const Tensor y = ops::matmul(input({3, 4}), input({4, 5}));
  EXPECT_EQ(kinds_of(checked({y, y + input({5})})), "matmul generated");
  apply("Accumulate", {input({3, 5}), y}, {{"combiner", static_cast<int64_t>(Combiner::kMax)}});
  EXPECT_EQ(kinds_of(checked({input({1})})), "matmul generated");
}

TEST_F(Fusion, MatmulsThatAreOnlySummedAddToEachOther) {
  const auto product = [&] { return ops::matmul(input({3, 4}), input({4, 5})); };
  const Tensor first = product();
  const Tensor two = first + product();
  EXPECT_EQ(kinds_of(checked({two + product()})), "matmul matmul matmul");
  EXPECT_EQ(kinds_of(checked({two, first})), "matmul matmul generated");
}

TEST_F(Fusion, AGradientsMatmulsAddToEachOtherAcrossItsOtherTerms) {
  const Tensor x = weight({3, 4});
  const Tensor y = x + ops::matmul(x, input({4, 4}));
  const Tensor z = ops::matmul(x, input({4, 4})) * y + ops::tanh(x);
  const CallList list = checked(gradients(loss_of(z)));
  EXPECT_TRUE(std::ranges::any_of(list.calls,
                                  [](const Call& call) { return has_flag(call, "accumulate"); }));
}

TEST_F(Fusion, ASumThatIsAddedToItselfKeepsItsMatmul) {
  const Tensor h = weight({3, 4});
  const Tensor twice = h + h;
  checked(gradients(loss_of(ops::matmul(twice, input({4, 4})) * twice)));
}

TEST_F(Fusion, ATiedTablesGradientsAreSummedInOneBuffer) {
  const Tensor table = weight({5, 4});
  const Tensor rows = ops::embedding(input({6}, DType::kInt32), table);
  const Call last = checked(gradients(loss_of(ops::MatMul(false, true)(rows, table)))).calls.back();
  ASSERT_EQ(last.kind, CallKind("scatter_add"));
  EXPECT_TRUE(attr<bool>(last.attrs, "accumulate"));
}

TEST_F(Fusion, AWideBiasIsRoundedIntoTheMatmulWhateverReadsTheSum) {
  const Tensor product = ops::matmul(input({3, 4}, kBf16), input({4, 5}, kBf16));
  const Tensor y = (product.astype(DType::kFloat32) + input({5})).astype(kBf16);
  EXPECT_EQ(kinds_of(checked({y}, make_target(DeviceKind::kCuda), 1e-2)), "generated matmul");
  EXPECT_EQ(kinds_of(checked({ops::tanh(y)}, make_target(DeviceKind::kCuda), 1e-2)),
            "generated matmul generated");
}

TEST_F(Fusion, ACastThereAndBackIsNoCall) {
  const Tensor x = input({3, 4}, kBf16).astype(DType::kFloat32).astype(kBf16);
  const Tensor y = ops::matmul(x, input({4, 5}, kBf16));
  EXPECT_EQ(kinds_of(checked({y}, make_target(DeviceKind::kCuda), 1e-2)), "matmul");
}

TEST_F(Fusion, AttentionWritesStackedGradientsInPlace) {
  Tensors qkv = ops::split(weight({2, 5, 3, 8}), 3, 2);
  for (Tensor& part : qkv) part = part.reshape({2, 5, 2, 4});
  const Tensors grads = gradients(loss_of(ops::attention(qkv[0], qkv[1], qkv[2], true)));
  EXPECT_EQ(checked(grads).calls.back().kind, kAttentionGradCall);
}

TEST_F(Fusion, Bfloat16MatmulsAreWidenedOnlyOnTheCpu) {
  const Tensor y = ops::matmul(input({3, 4}, kBf16), input({4, 5}, kBf16)) + input({5}, kBf16);
  EXPECT_EQ(kinds_of(checked({y}, {}, 1e-2)), "generated generated matmul generated");
  EXPECT_EQ(kinds_of(checked({y}, make_target(DeviceKind::kCuda), 1e-2)), "matmul");
}

TEST_F(Fusion, LookupsTouchOnlyTheRowsThatTheyName) {
  const Tensor table = weight({5, 4});
  const Tensor rows = ops::embedding(input({3, 6}, DType::kInt32), table);
  const CallList forward = checked({rows + input({6, 4})});
  ASSERT_EQ(kinds_of(forward), "generated");
  EXPECT_EQ(element_count(forward.calls[0].body.extents), 3 * 6 * 4);
  EXPECT_EQ(checked(gradients(loss_of(rows))).calls.back().kind, CallKind("scatter_add"));
}

TEST_F(Fusion, EmptyShardsGiveIdentitiesOrNoCall) {
  allow_empty_tensors();
  const Tensor none = input({0, 4});
  EXPECT_THAT(checked({ops::matmul(ops::exp(none), input({4, 5}))}).calls, IsEmpty());
  const Tensor ids = input({0}, DType::kInt32);
  const CallList list =
      checked({ops::MatMul(true, false)(none, input({0, 3})), ops::tanh(none).sum({0}),
               ops::embedding(input({2}, DType::kInt32), none),
               apply("ScatterAdd", {none, ids}, {{"axis", int64_t{0}}, {"shape", Shape{3, 4}}})});
  EXPECT_THAT(list.calls, testing::Each(testing::Field(&Call::inputs, IsEmpty())));
}

TEST_F(Fusion, TransfersKeepTheirOrderAndSendDenseTensors) {
  const Tensor x = input({3, 4});
  const Tensor early = ops::exp(x * input({3, 4}));
  transfer(early.transpose(), 0);
  const Tensor received = transfer(x, 1);
  std::vector<int64_t> numbers;
  for (const Call& call : checked({early + received}).calls) {
    if (call.kind != CallKind::kTransfer) continue;
    numbers.push_back(attr<int64_t>(call.attrs, "transfer"));
    EXPECT_EQ(call.inputs[0].strides, dense_strides(call.inputs[0].shape));
  }
  EXPECT_THAT(numbers, ElementsAre(0, 1));
}

TEST_F(Fusion, AttentionReadsItsOperandsWhereTheyLie) {
  const Tensors qkv = ops::split(weight({2, 5, 6, 4}), 3, 2);
  const Tensor y = ops::attention(qkv[0], qkv[1], qkv[2], true);
  EXPECT_EQ(kinds_of(checked({y})), "attention");
  const Tensors grads = gradients(loss_of(y));
  EXPECT_THAT(kinds_of(checked(grads)), HasSubstr("attention_grad"));
  EXPECT_THAT(kinds_of(checked(grads, {.fused_attention = false})),
              HasSubstr("blockwise_attention_grad"));
}

TEST_F(Fusion, CudaAttentionIsFusedOnlyWhereCudnnApplies) {
  const auto fuse = [&](int64_t size, DType dtype) {
    const Tensor x = input({1, 4, 2, size}, dtype);
    return LocalGraph({ops::attention(x, x, x, true)}).fuse(make_target(DeviceKind::kCuda));
  };
  EXPECT_EQ(kinds_of(fuse(8, kBf16)), "attention");
  const CallList wide = fuse(8, DType::kFloat32);
  EXPECT_THAT(kinds_of(wide), HasSubstr("blockwise_attention"));
  EXPECT_THAT(kinds_of(fuse(12, kBf16)), HasSubstr("blockwise_attention"));
}

TEST_F(Fusion, KeyHeadsWithoutQueryHeadsGetZeroGradients) {
  allow_empty_tensors();
  const Tensor q = input({1, 3, 0, 4});
  const Tensor k = input({1, 3, 2, 4});
  const Node node{&builtin_op("FlashAttentionGrad"),
                  {{"causal", true}, {"scale", 0.5}},
                  values_of({q, k, k, q, input({1, 0, 3}), q})};
  const LocalGraph graph(internal::apply(ir_, node));
  const std::vector<Array> results = graph.run(graph.fuse(), *make_reference_device());
  EXPECT_THAT(results[1].values(), testing::AllOf(SizeIs(24), testing::Each(0.0)));
  EXPECT_EQ(results[2], results[1]);
}

TEST_F(Fusion, ASmallWholePowerAndItsGradientAreProducts) {
  const Tensor x = weight({4, 8});
  const CallList list = checked(gradients(loss_of(ops::pow(x, 2) + ops::pow(x, 3))));
  for (const Call& call : list.calls) {
    for (const Term& term : call.body.terms) EXPECT_NE(term.code, Code::kPow);
  }
}

TEST_F(Fusion, TheGradientOfASliceIsSplitAtItsEnds) {
  const CallList list = checked(gradients(loss_of(ops::narrow(weight({400, 48}), 1, 16, 16))));
  EXPECT_THAT(codegen::schedule_call(list.calls.back(), DeviceKind::kCpu).phases, SizeIs(3));
}

TEST_F(Fusion, ALongChainIsSplitIntoKernelsOfBoundedSize) {
  const Tensor other = input({4});
  Tensor x = input({4});
  for (int i = 0; i < 2000; ++i) x = ops::sin(x) * 0.5 + other;
  const CallList list = checked({x});
  EXPECT_LT(list.calls.size(), 100);
  for (const Call& call : list.calls) EXPECT_LE(call.body.terms.size(), 1024);
}

}  // namespace
}  // namespace shardwright::internal
