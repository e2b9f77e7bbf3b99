// Large pointwise values are computed again unasked, which changes no gradient and no collective.
#include "runtime/exec/local_job.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

constexpr int64_t kHidden = 1024;
constexpr int64_t kLarge = 1024;  // Rows. Half as many make values that are kept as usual.

Plan gated(int64_t rows, int devices = 1, bool cut_apart = false) {
  const Graph graph;
  const Tensor x = graph.input("x", {rows, 4}, DType::kFloat64);
  const auto project = [&](const std::string& name) {
    return ops::matmul(x, graph.parameter(name, {4, kHidden}, DType::kFloat64, init::normal(1)));
  };
  const Tensor decomposed = ops::silu(project("gate"));
  const Tensor y = decomposed * project("up");
  if (cut_apart) {
    decomposed.primitive().shard({{devices, 1}});
    y.primitive().shard({{1, devices}, {1, devices}});
  }
  return plan(y.sum(), {.optimizer = optim::SGD{}, .devices = devices});
}

Arrays gradients(const Plan& step, const Array& x) {
  internal::LocalJob job(step);
  job.run({{"x", x}}, /*update=*/false);
  return job.read(internal::PortKind::kGradient);
}

TEST(Rematerialization, AreNotKeptAndGiveTheSumOfTheHalvesGradients) {
  constexpr int64_t kValueBytes = kLarge * kHidden * 8;
  EXPECT_LT(gated(kLarge).peak_bytes(), 2.1 * kValueBytes);
  EXPECT_GT(2 * gated(kLarge / 2).peak_bytes(), 3 * kValueBytes);

  const Array x = random_array({kLarge, 4}, 1);
  const Arrays first = gradients(gated(kLarge / 2), x.slice({{0, kLarge / 2}, {0, 4}}));
  const Arrays second = gradients(gated(kLarge / 2), x.slice({{kLarge / 2, kLarge}, {0, 4}}));
  for (const auto& [name, whole] : gradients(gated(kLarge, 3), x)) {
    for (int64_t i = 0; i < whole.size(); ++i)
      ASSERT_NEAR(whole.get(i), first.at(name).get(i) + second.at(name).get(i), 1e-9) << name;
  }
}

TEST(Rematerialization, RepeatNoTransfer) {
  EXPECT_EQ(gated(kLarge, 2, true).collectives("backward").size(),
            gated(kLarge / 2, 2, true).collectives("backward").size());
}

}  // namespace
}  // namespace shardwright::testing
