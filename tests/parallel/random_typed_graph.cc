#include "tests/parallel/random_typed_graph.h"

#include <cmath>
#include <limits>

#include "core/base/promotion.h"
#include "core/graph/index.h"
#include "tests/arrays.h"
#include "tests/parallel/random_marks.h"

namespace shardwright::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// bfloat16 holds every whole number up to this, so sums that stay below it are exact in any order.
constexpr double kLargestExact = 256;
constexpr int64_t kMaxTypedElements = 200;

// A tensor, and a bound on the magnitudes in it, which matters only if they are floats.
struct Bounded {
  Tensor tensor;
  double bound = 2;
};

// Grows a chain of ops. Integers wrap, which is exact, and floats stay small and whole.
class TypedGrower {
 public:
  explicit TypedGrower(uint64_t seed)
      : dice_(seed), case_{Graph(seed)}, batch_(dice_.between(1, 5)) {}

  RandomCase run(bool marked) {
    Shape shape = {batch_};
    for (int64_t left = dice_.between(1, 2); left > 0; --left) shape.push_back(dice_.between(1, 4));
    Bounded x{input(shape, random_dtype(dice_.seed()))};
    for (int64_t left = dice_.between(1, 4); left > 0 && x.tensor.ndim() > 0; --left) {
      const Bounded y = grow(x.tensor, x.bound);
      const bool is_exact = !is_float(y.tensor.dtype()) || y.bound <= kLargestExact;
      if (is_exact && element_count(y.tensor.shape()) <= kMaxTypedElements) x = y;
    }
    case_.outputs = {is_float(x.tensor.dtype()) && dice_.chance(50) ? scaled(x.tensor) : x.tensor};
    case_.options.devices = static_cast<int>(dice_.between(2, 8));
    case_.options.num_micro_batches = dice_.chance(60) ? 1 : static_cast<int>(dice_.between(2, 5));
    if (marked) mark_randomly(case_.outputs[0], case_.options.devices, dice_);
    return std::move(case_);
  }

 private:
  Tensor feed(Array array) {
    const std::string name = "x" + std::to_string(case_.feeds.size());
    const bool has_batch = !array.shape().empty() && array.shape()[0] == batch_;
    Tensor x = case_.graph.input(name, array.shape(), array.dtype(),
                                 has_batch ? std::optional(0) : std::nullopt);
    case_.feeds[name] = std::move(array);
    return x;
  }

  Tensor input(const Shape& shape, DType dtype) {
    return feed(random_elements(shape, dtype, dice_.seed()));
  }

  // Ids may have any integer type.
  Tensor ids(const Shape& shape, int64_t count) {
    DType dtype = DType::kBool;
    while (!is_integer(dtype)) dtype = random_dtype(dice_.seed());
    return feed(random_ids(shape, count, dice_.seed()).cast(dtype));
  }

  // By numbers that turn the terms of a sum into NaN, though not the sum.
  Tensor scaled(const Tensor& x) {
    const std::vector<double> numbers = {0, 0, kInfinity, -kInfinity, 1, -1};
    Array array(x.dtype(), x.shape());
    for (int64_t i = 0; i < array.size(); ++i) array.set(i, dice_.pick(numbers));
    const Operand by = dice_.chance(50) ? Operand(feed(array)) : Operand(dice_.pick(numbers));
    return dice_.chance(50) ? x / by : x * by;
  }

  Bounded reduced(const Tensor& x, double bound, int64_t along) {
    const bool keep = dice_.chance(50);
    const auto size = static_cast<double>(x.shape()[along]);
    switch (dice_.between(0, 9)) {
      case 0:
      case 1:
        return {x.max({along}, keep), bound};
      case 2:
      case 3:
        return {x.min({along}, keep), bound};
      case 4:
        return {dice_.chance(50) ? x.argmax(along, keep) : x.argmin(along, keep)};
      case 5:
        return {dice_.chance(50) ? x.any({along}, keep) : x.all({along}, keep)};
      case 6:
        return {x.prod({along}, keep), std::pow(bound, size)};
      default:
        return {x.sum({along}, keep), bound * size};
    }
  }

  Bounded converted(const Tensor& x, double bound) {
    const DType dtype = random_dtype(dice_.seed());
    if (is_float(dtype) && is_integer(x.dtype())) return {(x % 3).astype(dtype)};
    return {x.astype(dtype), bound};
  }

  // Only floats can be scattered by their extremes, and bools have no sum.
  Bounded scattered(const Tensor& x, double bound, int64_t along) {
    std::vector<std::string> ways = {"none"};
    if (x.dtype() != DType::kBool) ways.emplace_back("sum");
    if (is_float(x.dtype())) ways.insert(ways.end(), {"max", "min"});
    const int64_t size = x.shape()[along];
    const ops::Scatter scatter(along, dice_.pick(ways), dice_.chance(50));
    const Tensor places = ids(x.shape(), size);
    return {scatter(input(x.shape(), x.dtype()), places, x), 2 + bound * static_cast<double>(size)};
  }

  Tensor moved(const Tensor& x, int64_t along) {
    const int64_t size = x.shape()[along];
    Shape widths(2 * x.ndim());
    widths[2 * along + dice_.between(0, 1)] = 1;
    switch (dice_.between(0, 4)) {
      case 0:
        return x.reshape(dice_.factors(element_count(x.shape()), dice_.between(1, 3)));
      case 1:
        return ops::flip(x, {along});
      case 2:
        return ops::pad(x, widths, "constant", 1);
      case 3:
        return ops::narrow(x, along, size / 2, size - size / 2);
      default:
        if (x.ndim() < 2) return x;
        return ops::index(x, {case_.graph.arange(x.shape()[0]), ids({x.shape()[0]}, x.shape()[1])});
    }
  }

  Bounded grow(const Tensor& x, double bound) {
    const int64_t along = dice_.between(0, x.ndim() - 1);
    const int64_t size = x.shape()[along];
    const int64_t inner = x.shape().back();
    if (dice_.chance(45)) return reduced(x, bound, along);
    if (dice_.chance(20)) return {moved(x, along), bound};
    if (is_float(x.dtype()) && dice_.chance(25)) return {scaled(x), bound};
    switch (dice_.between(0, 9)) {
      case 0:
        return {x + input(x.shape(), x.dtype()), bound + 2};
      case 1:
        return {x * input(x.shape(), x.dtype()), bound * 2};
      case 2:
        return converted(x, bound);
      case 3:
        return {ops::gather(x, ids({dice_.between(1, 3)}, size), along), bound};
      case 4:
        return {ops::take_along_axis(x, ids(x.shape(), size), along), bound};
      case 5:
        return {ops::concat({x, input(x.shape(), x.dtype())}, along), bound};
      case 6:
        return {ops::cumsum(x, along), bound * static_cast<double>(size)};
      case 7:
        return scattered(x, bound, along);
      default:
        if (x.dtype() == DType::kBool || x.ndim() < 2) return converted(x, bound);
        return {ops::matmul(x, input({inner, dice_.between(1, 3)}, x.dtype())),
                bound * 2 * static_cast<double>(inner)};
    }
  }

  Dice dice_;
  RandomCase case_;
  int64_t batch_;
};

}  // namespace

RandomCase random_typed_case(uint64_t seed, bool marked) { return TypedGrower(seed).run(marked); }

Array random_elements(const Shape& shape, DType dtype, uint64_t seed) {
  Dice dice(seed);
  std::vector<int64_t> elements(element_count(shape));
  for (int64_t& element : elements) {
    element = is_float(dtype)
                  ? dice.between(-2, 2)
                  : dice.pick<int64_t>({internal::lowest_of(dtype),
                                        static_cast<int64_t>(internal::highest_of(dtype)),
                                        dice.between(-2, 2), static_cast<int64_t>(dice.seed())});
  }
  return Array::of(shape, elements).cast(dtype);
}

DType random_dtype(uint64_t seed) {
  return static_cast<DType>(Dice(seed).between(0, static_cast<int64_t>(DType::kFloat64)));
}

}  // namespace shardwright::testing
