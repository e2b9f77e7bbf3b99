#include "launcher/cli/calibration_plans.h"

#include "core/graph/graph.h"
#include "core/ops/ops.h"

namespace shardwright::internal {
namespace {

class ProbeWeights {
 public:
  Tensor operator()(const Shape& shape) {
    return graph_.parameter("w" + std::to_string(count_++), shape, init::normal(0.05));
  }

 private:
  Graph graph_;
  int count_ = 0;
};

}  // namespace

Plan kernel_probe(DeviceKind device, Precision precision, int ranks) {
  const int64_t scale = device == DeviceKind::kCuda ? 8 : 1;
  ProbeWeights weights;
  Tensor loss;
  const auto add = [&](const Tensor& y) {
    const Tensor part = ops::square(y).mean();
    loss = loss ? loss + part : part;
  };
  for (const auto& [rows, width, hidden] :
       std::initializer_list<std::array<int64_t, 3>>{{32, 256, 1024},
                                                     {128, 512, 512},
                                                     {256, 64, 256},
                                                     {256, 256, 1024},
                                                     {512, 256, 128},
                                                     {1024, 256, 1024},
                                                     {1024, 128, 32},
                                                     {2048, 256, 512},
                                                     {512, 1024, 1024}}) {
    const Tensor x = weights({rows * scale, width * scale});
    const Tensor normed = ops::rms_norm(x, weights({width * scale}));
    const Tensor up = ops::matmul(normed, weights({width * scale, hidden * scale}));
    add(x + ops::matmul(rows % 512 == 0 ? ops::gelu(up, "tanh") : ops::silu(up),
                        weights({hidden * scale, width * scale})));
  }
  for (const auto& [batch, seq, size] : std::initializer_list<std::array<int64_t, 3>>{
           {8, 64, 64}, {4, 256, 32}, {4, 256, 64}, {2, 512, 64}}) {
    const Shape shape = {batch, seq * scale, 4 * scale,
                         device == DeviceKind::kCuda ? 2 * size : size};
    add(ops::attention(weights(shape), weights(shape), weights(shape), /*causal=*/true));
  }
  return plan(loss, {.optimizer = optim::AdamW{.lr = 1e-5},
                     .clip_norm = 1,
                     .devices = ranks,
                     .device = device,
                     .precision = precision});
}

Plan link_probe(DeviceKind device, int ranks, int group) {
  const Layout layout({ranks / group, group}, {"groups", "members"});
  const Sharding by_rows = layout({"members", "None"});
  const int64_t most = device == DeviceKind::kCuda ? 1 << 26 : 1 << 20;
  ProbeWeights weights;
  Tensor last = weights({});
  for (int64_t count = most >> 10; count <= most; count *= 4) {
    const int64_t size = (count + group - 1) / group * group;
    // Each collective depends on the one before it, so none overlaps another and each can be timed
    // alone.
    const auto rows = [&] { return weights({group, size}) * last; };
    last = ops::ReduceSum({0}).shard({by_rows}, {layout({"None"})})(rows()).max();
    const Tensor part = ops::ReduceSum({0}).shard({by_rows}, {layout({"members"})})(rows());
    last =
        ops::ReduceMax().shard({layout({"None"})})(ops::Tanh().shard({layout({"members"})})(part));
    last = ops::tanh(last);
  }
  return plan(last, {.devices = ranks, .device = device});
}

}  // namespace shardwright::internal
