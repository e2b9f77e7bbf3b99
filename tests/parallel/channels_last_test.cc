// A convolutional network's activations lie channels-last from its first layer to its last, in both
// passes. tests/python/test_channels_last.py checks the numbers against PyTorch.
#include <algorithm>
#include <functional>

#include "core/ops/ops.h"
#include "kernels/fuse/views.h"
#include "parallel/planned.h"
#include "tests/arrays.h"

namespace shardwright::internal {
namespace {

using ::testing::IsEmpty;
using ::testing::Not;

// Only activations are as large as this, on any rank. The picture and the weights are smaller.
constexpr int64_t kLeastActivation = 2 * 32 * 12 * 12;

class ConvNet {
 public:
  // ResNet's stem, a MobileNet's block, a U-Net's norm and ConvNeXt's block.
  Tensor loss(const std::function<Tensor(const Tensor&)>& between = std::identity()) {
    Tensor x = conv(graph_.input("picture", {4, 3, 24, 24}), 32, 3, 1, {.padding = {1}});
    x = between(ops::MaxPool({3}, {{2}, {1}})(ops::relu(batch_norm(x))));
    Tensor y = ops::relu6(batch_norm(conv(x, 64, 1)));
    y = conv(ops::pad(y, {0, 0, 0, 0, 1, 1, 1, 1}), 64, 3, 64);
    x = x + conv(ops::silu(ops::group_norm(y, 8, weight({64}), weight({64}))), 32, 1);
    y = ops::transpose(conv(x, 32, 7, 32, {.padding = {3}}), {0, 2, 3, 1});
    y = ops::gelu(ops::matmul(ops::LayerNorm()(y, weight({32})), weight({32, 64})));
    x = x + ops::transpose(ops::matmul(y, weight({64, 32})) * weight({32}), {0, 3, 1, 2});
    return ops::square(conv(x, 32, 3, 4, {.padding = {1}}).mean({2, 3})).mean();
  }

 private:
  std::string new_name() { return "w" + std::to_string(names_++); }
  Tensor weight(const Shape& shape) { return graph_.parameter(new_name(), shape, init::normal(1)); }

  Tensor conv(const Tensor& x, int64_t outputs, int64_t side, int64_t groups = 1,
              const ops::Sliding& sliding = {}) {
    return ops::Conv(sliding, groups)(x, weight({outputs, x.shape()[1] / groups, side, side}),
                                      weight({outputs}));
  }

  Tensor batch_norm(const Tensor& x) {
    const Shape shape = {x.shape()[1]};
    const auto statistic = [&] { return graph_.buffer(new_name(), Array(DType::kFloat32, shape)); };
    return ops::batch_norm(x, statistic(), statistic(), weight(shape), weight(shape));
  }

  Graph graph_;
  int names_ = 0;
};

// The calls that copy an activation, or that walk two in different orders.
std::vector<std::string> reordering_calls(const Plan& plan) {
  const auto is_activation = [](const View& view) {
    return element_count(view.shape) >= kLeastActivation;
  };
  std::vector<std::string> found;
  for (const Call& call : PlanAccess::get(plan).data->program_of(0).calls) {
    bool reorders = call.kind == CallKind::kCopy && is_activation(call.outputs[0]);
    std::vector<int> innermost;
    const auto note = [&](const View& view, const TermList& subscripts) {
      if (!is_activation(view)) return;
      innermost.push_back(
          subscripts[std::ranges::min_element(view.strides) - view.strides.begin()]);
      reorders |= innermost.back() != innermost.front();
    };
    for (const Term& term : call.body.terms) {
      if (term.code == Code::kLoad) note(call.inputs[term.integer], term.args);
    }
    for (size_t k = 0; k < call.body.stores.size(); ++k)
      note(call.outputs[k], call.body.stores[k].at);
    if (reorders) found.push_back(call.name);
  }
  return found;
}

TEST(ChannelsLast, NoActivationIsReorderedBetweenLayers) {
  const Tensor loss = ConvNet().loss();
  for (const int devices : {1, 2}) {
    PlanOptions options{
        .optimizer = optim::SGD{0.1}, .devices = devices, .mode = Mode::kDataParallel};
    EXPECT_THAT(reordering_calls(plan(loss, options)), IsEmpty());
    options.device = DeviceKind::kCuda;
    options.precision = Precision::kBf16Mixed;
    EXPECT_THAT(reordering_calls(plan(loss, options)), IsEmpty());
  }
}

// This also shows that the test above can fail.
TEST(ChannelsLast, AFlattenedImageMustBeReordered) {
  const Tensor loss = ConvNet().loss([](const Tensor& x) {
    return ops::softmax(x.reshape({x.shape()[0], -1})).reshape(x.shape());
  });
  EXPECT_THAT(reordering_calls(plan(loss, {.optimizer = optim::SGD{0.1}})), Not(IsEmpty()));
}

}  // namespace
}  // namespace shardwright::internal
