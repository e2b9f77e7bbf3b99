// Every pair of layouts, on integer data, so that a sum made never, twice or late is seen exactly.
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using Dims = std::vector<Layout::Names>;

// Every way to give some of the axes, in any order, to `count` dimensions.
std::vector<Dims> all_shardings(const std::vector<std::string>& axes, size_t count) {
  std::vector<Dims> shardings = {Dims(count, "None")};
  for (const std::string& axis : axes) {
    for (Dims sharding : std::vector<Dims>(shardings)) {
      for (Layout::Names& dim : sharding) {
        for (int64_t at = 1; at <= std::ssize(dim.names); ++at) {
          dim.names.insert(dim.names.begin() + at, axis);
          shardings.push_back(sharding);
          dim.names.erase(dim.names.begin() + at);
        }
      }
    }
  }
  return shardings;
}

// A matmul whose rows, columns and contraction are sharded in every way leaves every layout,
// partial ones too. Each is taken to every layout that is not partial.
void check_all_pairs(const Shape& matrix, const Shape& shape) {
  std::vector<std::string> axes = {"a", "b", "c"};
  axes.resize(matrix.size());
  const Layout layout(matrix, axes);
  const Array left = counting({shape[0], 5}, 1);
  const Array right = counting({5, shape[1]}, -9);
  Array expected(DType::kFloat64, shape);
  for (int64_t i = 0; i < expected.size(); ++i) {
    for (int64_t k = 0; k < 5; ++k) {
      expected.set(i, expected.get(i) +
                          left.get(i / shape[1] * 5 + k) * right.get(k * shape[1] + i % shape[1]));
    }
  }

  for (const Dims& from : all_shardings(axes, 3)) {
    const Graph graph;
    const Tensor x = graph.input("x", left.shape(), DType::kFloat64);
    const Tensor w = graph.parameter("w", right);
    std::vector<Tensor> outputs;
    for (const Dims& to : all_shardings(axes, 2)) {
      outputs.push_back(ops::MatMul().shard(
          {layout({from[0], from[1]}), layout({from[1], from[2]})}, {layout(to)})(x, w));
    }
    const Plan spread = plan(outputs, {.devices = static_cast<int>(element_count(matrix))});
    const FirstStep step(spread, {{"x", left}});
    for (size_t i = 0; i < outputs.size(); ++i)
      ASSERT_EQ(step.output(i), expected) << "output " << i << " of\n" << spread;
  }
}

TEST(Reshard, EveryPairOnTwoByTwo) {
  check_all_pairs({2, 2}, {4, 8});
  check_all_pairs({2, 2}, {3, 5});
}

TEST(Reshard, EveryPairOnTwoByThree) {
  check_all_pairs({2, 3}, {6, 12});
  check_all_pairs({2, 3}, {5, 7});
}

TEST(Reshard, EveryPairOnTwoByTwoByTwo) { check_all_pairs({2, 2, 2}, {8, 5}); }

TEST(Reshard, CrossesDeviceMatricesThatShareNoAxis) {
  const Graph graph;
  const Tensor first = ops::Neg().shard({{2, 3}})(graph.input("x", {7, 9}, DType::kFloat64));
  const Plan spread = plan(ops::Neg().shard({{3, 2}})(first), {.devices = 6});
  EXPECT_EQ(FirstStep(spread, {{"x", counting({7, 9})}}).output().values(),
            counting({7, 9}).values());
}

TEST(Reshard, SendsOnlyWhatTheOtherRanksLack) {
  const Graph graph;
  const Tensor rows = ops::Neg().shard({{4, 1}})(graph.input("x", {8, 12}));
  const Plan spread = plan(ops::Neg().shard({{1, 4}})(rows), {.devices = 4});
  // Two rows of three columns to each of three peers.
  for (const internal::StepStats& stats : FirstStep(spread, {{"x", counting({8, 12})}}).stats)
    EXPECT_EQ(stats.bytes_sent, 2 * 3 * 3 * 4);
}

}  // namespace
}  // namespace shardwright::testing
