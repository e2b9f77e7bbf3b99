// Seeded random bodies and views. Every value is a small integer, so results must be exact.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <random>

#include "kernels/schedule/flat_body.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal::codegen {
namespace {

constexpr double kLargestExact = 1 << 22;
constexpr int64_t kMostElements = 20000;

class RandomCall {
 public:
  explicit RandomCall(int seed) : random_(seed) {}

  Call make() {
    int64_t elements = 1;
    // Now and then one index is long enough to be streamed, split or taken in pieces.
    if (below(16) == 0) extents_.push_back(elements = pick<int64_t>({4100, 16400, 65537}));
    for (int count = below(16) == 0 ? 0 : 2 + below(3); count > 0; --count) {
      const int64_t extent = pick<int64_t>({0, 1, 2, 2, 3, 5, 8, 8, 16, 17, 24, 40, 70, 129, 1200});
      if (elements * extent > kMostElements) continue;
      elements *= std::max<int64_t>(extent, 1);
      extents_.push_back(extent);
    }
    std::shuffle(extents_.begin(), extents_.end(), random_);
    // Most bodies keep to two groups of indices, as the templates expect. The rest are free.
    side_ = below(4) == 0 ? 0 : bit(below(extents_.size() + 1)) - 1;
    std::vector<TensorType> inputs;
    for (int count = 1 + below(3); count > 0; --count) {
      std::vector<int>& indices =
          subscripts_.emplace_back(members(inputs.empty() ? all() : some()));
      if (below(4) == 0) std::shuffle(indices.begin(), indices.end(), random_);
      inputs.push_back({any_type(), {}});
      for (const int index : indices) inputs.back().shape.push_back(extents_[index]);
    }
    Call call = make_call(inputs, [&](Body& body) { write(body); });
    for (View& view : call.inputs) scatter(view);
    for (View& view : call.outputs) scatter(view);
    return call;
  }

 private:
  struct Value {
    Expr expr;
    Bits free = 0;
    double bound = 8;
  };

  int below(size_t count) { return static_cast<int>(random_() % count); }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }
  DType any_type() { return below(2) == 0 ? DType::kFloat32 : static_cast<DType>(below(6)); }
  Bits all() const { return bit(extents_.size()) - 1; }
  Bits some() {
    return side_ == 0 ? random_() & all() : pick<Bits>({all(), side_, all() & ~side_});
  }

  Exprs indices_in(Bits set) const {
    Exprs result;
    for (const int index : members(set)) result.push_back(indices_[index]);
    return result;
  }

  void write(Body& body) {
    indices_ = body.indices(extents_);
    for (int input = 0; input < body.input_count(); ++input) values_.push_back(load(body, input));
    for (int count = 2 + below(12); count > 0; --count) {
      const Value value = operation(body);
      if (value.bound < kLargestExact) values_.push_back(value);
    }
    Bits empty = 0;
    for (int index = 0; index < extents_.size(); ++index) empty |= extents_[index] ? 0 : bit(index);
    for (int count = 1 + below(3); count > 0; --count) {
      Value value = count == 1 ? values_.back() : pick(values_);
      if ((value.free & empty) != 0) value = reduce(value, empty, Combiner::kSum);
      const Bits stored = value.free | (below(4) == 0 ? some() & ~empty : 0);
      const DType type = any_type();
      body.store(indices_in(stored), cast(value.expr, type), type);
    }
  }

  Value load(Body& body, int input) {
    Value value;
    Exprs at;
    for (const int index : subscripts_[input]) {
      const int64_t last = extents_[index] - 1;
      Expr subscript = indices_[index];
      const int kind = last < 1 ? -1 : below(16);
      if (kind == 0) subscript = body.integer(last) - subscript;
      if (kind == 1) subscript = clamp(subscript + body.integer(below(9) - 4), 0, last);
      if (kind == 2) subscript = subscript / body.integer(1 + below(4));
      if (kind == 3) subscript = binary(Code::kMod, subscript * 3 + 1, body.integer(last + 1));
      if (kind == 4 && !values_.empty()) {
        const Value data = pick(values_);
        subscript = clamp(subscript + cast(data.expr, DType::kInt64), 0, last);
        value.free |= data.free;
      }
      at.push_back(subscript);
      value.free |= bit(index);
    }
    value.expr = body.load(input, at);
    return value;
  }

  // Sums and products of bools are not defined.
  static Expr number(const Value& value) {
    return value.expr.type() == DType::kBool ? cast(value.expr, DType::kInt32) : value.expr;
  }

  Value reduce(const Value& value, Bits folded, Combiner combiner) {
    double count = 1;
    for (const int index : members(folded)) count *= extents_[index];
    // The maximum of nothing is an infinity, which has no exact cast.
    if (count == 0) combiner = Combiner::kSum;
    const bool sums = combiner == Combiner::kSum;
    const Expr folding = sums ? number(value) : value.expr;
    return {folding.body->reduce(combiner, folding, indices_in(folded)), value.free & ~folded,
            value.bound * (sums ? count : 1)};
  }

  Value operation(Body& body) {
    const Value a = below(4) != 0 ? values_.back() : pick(values_);
    const Value b = pick(values_);
    const Bits free = a.free | b.free;
    switch (below(11)) {
      case 0:
        return load(body, below(body.input_count()));
      case 1:
        return {number(a) * number(b), free, std::max(a.bound, 1.0) * std::max(b.bound, 1.0)};
      case 2:
        return {unary(pick<Code>({Code::kNeg, Code::kAbs}), number(a)), a.free, a.bound};
      case 3: {
        const Expr converted = cast(a.expr, any_type());
        return {cast(converted, widen(converted.type())), a.free, 2 * a.bound + 1};
      }
      case 4:
        return choice(body, a, b);
      case 5:
      case 6:
      case 7:
        return reduce(a, some(), static_cast<Combiner>(below(3)));
      default:
        return {binary(pick<Code>({Code::kAdd, Code::kSub, Code::kMax, Code::kMin}), number(a),
                       number(b)),
                free, a.bound + b.bound};
    }
  }

  Value choice(Body& body, const Value& a, const Value& b) {
    const Code test = pick<Code>({Code::kLess, Code::kLessEqual, Code::kEqual});
    Value result{binary(test, a.expr, b.expr), a.free | b.free, a.bound + b.bound + 1};
    if (!extents_.empty() && below(3) != 0) {
      const int index = below(extents_.size());
      const Expr limit = below(4) == 0 ? argument(body, 0) : body.integer(below(20));
      const Expr place = binary(test, indices_[index], limit);
      const Expr both = binary(pick<Code>({Code::kAnd, Code::kOr}), place, result.expr);
      result.expr = pick<Expr>({place, unary(Code::kNot, place), both});
      result.free |= bit(index);
    }
    result.expr = select(result.expr, a.expr, b.expr);
    return result;
  }

  // Sometimes gives a view an offset, gaps, or another order in memory.
  void scatter(View& view) {
    if (below(2) == 0) return;
    view.offset = pick<int64_t>({0, 1, 2, 4, 8});
    std::vector<int> order = members(bit(view.shape.size()) - 1);
    std::reverse(order.begin(), order.end());
    if (below(3) == 0) std::shuffle(order.begin(), order.end(), random_);
    int64_t stride = pick<int64_t>({1, 1, 1, 2});
    for (const int d : order) {
      view.strides[d] = stride;
      stride = stride * view.shape[d] + pick<int64_t>({0, 0, 1, 8});
    }
  }

  std::mt19937 random_;
  Shape extents_;
  Bits side_ = 0;
  std::vector<std::vector<int>> subscripts_;
  Exprs indices_;
  std::vector<Value> values_;
};

// For a longer search, --gtest_repeat takes new seeds each time.
TEST(RandomComputes, MatchTheReferenceExactly) {
  static int next_seed = 0;
  std::vector<Call> calls;
  for (int k = 0; k < 120; ++k) {
    calls.push_back(RandomCall(next_seed).make());
    calls.back().name = fmt::format("seed {}", next_seed++);
  }
  const std::vector<std::shared_ptr<Kernel>> kernels = compile(calls);
  for (size_t k = 0; k < calls.size() && !HasFailure(); ++k) {
    SCOPED_TRACE(calls[k].name + "\n" + describe(calls[k].body));
    expect_correct(calls[k], *kernels[k], Buffers(calls[k], true), 0);
  }
}

}  // namespace
}  // namespace shardwright::internal::codegen
