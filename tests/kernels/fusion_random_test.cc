// Random graphs of views, broadcasts, reductions, matmuls and lookups, fused and by definition.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <random>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/devices.h"
#include "tests/kernels/fusion_harness.h"

namespace shardwright::internal {
namespace {

class RandomGraph {
 public:
  explicit RandomGraph(uint64_t seed) : random_(seed) {
    Shape shape(1 + below(4));
    for (int64_t& size : shape) size = std::array{1, 2, 2, 3, 4, 6}.at(below(6));
    tensors_ = {input(shape)};
    for (int64_t count = 3 + below(25); count > 0; --count) {
      const Tensor next = grow(recent());
      if (element_count(next.shape()) <= 400) tensors_.push_back(next);
    }
  }

  Tensors outputs() { return {tensors_.back(), recent(), tensors_[below(std::ssize(tensors_))]}; }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  Tensor recent() {
    const int64_t count = std::ssize(tensors_);
    return tensors_[count - 1 - below(1 + below(std::min<int64_t>(count, 6)))];
  }

  Tensor input(const Shape& shape, DType dtype = DType::kFloat64) {
    return graph_.input(fmt::format("x{}", inputs_++), shape, dtype, std::nullopt);
  }

  // An earlier tensor that broadcasts against `x`, where there is one.
  Tensor partner(const Tensor& x) {
    Shape shape = x.shape();
    for (int attempt = 0; attempt < 4; ++attempt) {
      Tensor other = recent();
      const Shape theirs = other.shape();
      if (element_count(theirs) == element_count(shape)) return other.reshape(shape);
      const auto fits = [](int64_t a, int64_t b) { return a == b || a == 1 || b == 1; };
      const size_t common = std::min(theirs.size(), shape.size());
      if (std::equal(shape.rbegin(), shape.rbegin() + common, theirs.rbegin(), fits)) return other;
    }
    for (int64_t& size : shape) size = below(3) == 0 ? 1 : size;
    return input(shape);
  }

  Shape factors_of(int64_t count) {
    Shape shape;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const int64_t factor = 1 + below(6);
      if (count % factor != 0) continue;
      shape.push_back(factor);
      count /= factor;
    }
    shape.insert(shape.begin() + below(std::ssize(shape) + 1), count);
    return shape;
  }

  Tensor view(const Tensor& x, int64_t axis) {
    Shape shape = x.shape();
    const int64_t start = below(shape[axis]);
    std::vector<int64_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    switch (below(5)) {
      case 0:
        return ops::narrow(x, axis, start, 1 + below(shape[axis] - start));
      case 1:
        for (int64_t& size : shape) size = size == 1 ? 2 : size;
        return ops::broadcast_to(x, shape);
      case 2:
        return x.transpose(order);
      default:
        return x.reshape(factors_of(element_count(shape)));
    }
  }

  Tensor product(const Tensor& x) {
    const Shape shape = x.shape();
    if (shape.size() > 1 && below(2) == 0) {
      const bool left = below(2) == 0;
      return ops::MatMul(left, !left)(x, ops::tanh(x));
    }
    const int64_t width = 1 + below(4);
    const Tensor y = ops::matmul(x, input({shape.back(), width}));
    if (below(2) == 0) return y;
    return y + (below(2) == 0 ? input({width}) : ops::matmul(-x, input({shape.back(), width})));
  }

  Tensor lookup(const Tensor& x, int64_t axis) {
    Shape shape = x.shape();
    if (below(2) == 0) return ops::Gather(axis)(x, input({1 + below(3), 2}, DType::kInt32));
    const Tensor ids = input({std::exchange(shape[axis], 1 + below(6))}, DType::kInt64);
    return apply("ScatterAdd", {x, ids}, {{"axis", axis}, {"shape", shape}});
  }

  Tensor grow(const Tensor& x) {
    if (x.ndim() == 0 || x.ndim() > 5) return x.reshape({-1});
    const int64_t axis = below(x.ndim());
    switch (below(18)) {
      case 0:
        return ops::tanh(x);
      case 1:
        return x * 0.5 - graph_.arange(x.shape().back(), DType::kFloat64);
      case 2:
        return (x + 0.123).astype(DType::kBFloat16).astype(DType::kFloat64);
      case 3:
        return ops::sin(x * partner(x));
      case 4:
      case 5:
      case 6:
        return x + partner(x);
      case 7:
        return x.sum({axis}, below(2) == 0);
      case 8:
        return x.max({-1}, true);
      case 9:
        return below(2) == 0 ? x.mean() : x.sum({0});
      case 10:
        return ops::softmax(x, below(3) == 0 ? axis : -1);
      case 11:
        return ops::concat({x, -x}, axis);
      case 12:
        return product(x);
      case 13:
        return lookup(x, axis);
      default:
        return view(x, axis);
    }
  }

  std::mt19937_64 random_;
  Graph graph_;
  Tensors tensors_;
  int inputs_ = 0;
};

// SHARDWRIGHT_FUSION_ROUNDS multiplies the number of graphs, for a longer run.
template <typename Run>
void check_random_graphs(int count, const Target& target, const Run& run) {
  const char* times = std::getenv("SHARDWRIGHT_FUSION_ROUNDS");
  for (int seed = 0; seed < count * (times != nullptr ? std::stoi(times) : 1); ++seed) {
    const LocalGraph graph(RandomGraph(seed).outputs(), seed % 3);
    const CallList list = graph.fuse(target);
    SCOPED_TRACE(fmt::format("seed {}\n{}", seed, describe(list)));
    expect_close(run(graph, list), graph.by_definition(), 1e-9);
    if (testing::Test::HasFailure()) return;
  }
}

TEST(RandomFusion, MatchesTheNodesOneByOne) {
  const auto device = make_reference_device();
  check_random_graphs(1500, {}, [&](const LocalGraph& graph, const CallList& list) {
    return graph.run(list, *device);
  });
}

TEST(RandomFusion, MatchesOnceCompiled) {
  const auto device = make_cpu_device(2);
  check_random_graphs(20, {}, [&](const LocalGraph& graph, const CallList& list) {
    return graph.run(list, *device);
  });
}

TEST(RandomFusion, MatchesAsScheduledForCuda) {
  check_random_graphs(
      100, make_target(DeviceKind::kCuda),
      [](const LocalGraph& graph, const CallList& list) { return graph.interpret_for_cuda(list); });
}

}  // namespace
}  // namespace shardwright::internal
