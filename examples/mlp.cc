// An MLP written for one device and marked up by hand: two pipeline stages of four workers, the
// first of them sharded by batch and by columns. It learns a fixed function of random inputs.
#include <shardwright/shardwright.h>

#include <cmath>
#include <iostream>
#include <random>

namespace sw = shardwright;
namespace ops = shardwright::ops;

namespace {

constexpr int64_t kBatch = 64;
constexpr int64_t kInputs = 32;
constexpr int64_t kHidden = 128;
constexpr int64_t kOutputs = 8;

// Output j of a sample is the sine of its input j.
sw::Arrays make_batch(std::mt19937& engine) {
  std::uniform_real_distribution<double> uniform(-2, 2);
  sw::Array x(sw::DType::kFloat32, {kBatch, kInputs});
  sw::Array y(sw::DType::kFloat32, {kBatch, kOutputs});
  for (int64_t i = 0; i < x.size(); ++i) x.set(i, uniform(engine));
  for (int64_t i = 0; i < y.size(); ++i)
    y.set(i, std::sin(x.get(i / kOutputs * kInputs + i % kOutputs)));
  return {{"x", x}, {"y", y}};
}

}  // namespace

int main() try {
  const sw::Graph g(/*seed=*/0);
  const sw::Tensor x = g.input("x", {kBatch, kInputs});
  const sw::Tensor y = g.input("y", {kBatch, kOutputs});
  const sw::Tensor w1 = g.parameter("w1", {kInputs, kHidden}, sw::init::normal(0.1));
  const sw::Tensor b1 = g.parameter("b1", {kHidden}, sw::init::zeros());
  const sw::Tensor w2 = g.parameter("w2", {kHidden, kOutputs}, sw::init::normal(0.1));

  // Three primitives are marked. The planner decides the rest.
  const auto up = ops::MatMul().shard({{2, 1}, {1, 2}}).set_stage(0).set_prim_instance_name("up");
  const sw::Tensor hidden = ops::GeLU().recompute()(up(x, w1) + b1);
  const sw::Tensor loss = ops::mse_loss(ops::MatMul().set_stage(1)(hidden, w2), y);

  // It asks for the CPU so that it runs anywhere. Otherwise a host with GPUs must have enough.
  const sw::Plan plan = sw::plan(loss, {.optimizer = sw::optim::AdamW{.lr = 1e-2},
                                        .clip_norm = 1.0,
                                        .devices = 8,
                                        .num_micro_batches = 4,
                                        .device = sw::DeviceKind::kCpu});
  std::cout << plan << '\n';

  std::mt19937 engine(0);
  const sw::Verification check = sw::verify(plan, make_batch(engine));
  std::cout << "Largest difference from one device: " << check.error << '\n';

  sw::Job job = sw::launch(plan);
  double last = 0;
  for (int step = 1; step <= 100; ++step) {
    last = job.step(make_batch(engine)).loss;
    if (step == 1 || step % 20 == 0) std::cout << "step " << step << "  loss " << last << '\n';
  }
  return check.ok && last < 0.1 ? 0 : 1;
} catch (const sw::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
