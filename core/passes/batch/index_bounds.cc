#include "core/passes/batch/index_bounds.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "core/base/promotion.h"
#include "core/op/attributes.h"

namespace shardwright::internal {
namespace {

constexpr double kInfinity = IndexInterval::kInfinity;
constexpr int kMostSteps = 1000;

// One entry for each sample, or one that holds for all.
using Bounds = std::vector<IndexBounds>;

IndexInterval operator+(IndexInterval a, IndexInterval b) {
  return {a.low + b.low, a.high + b.high};
}
IndexInterval operator*(IndexInterval a, double factor) {
  if (factor == 0) return {0, 0};
  return factor > 0 ? IndexInterval{a.low * factor, a.high * factor}
                    : IndexInterval{a.high * factor, a.low * factor};
}
IndexInterval hull(IndexInterval a, IndexInterval b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

IndexBounds within(IndexInterval value) { return {.value = value, .residue = value}; }
bool may_be_missing(const IndexBounds& x) { return x.missing > -kInfinity; }

// The same elements, with the negative ones counted among the others.
IndexBounds merged(const IndexBounds& x) {
  if (!may_be_missing(x)) return x;
  return {.value = {-kInfinity, std::max(x.value.high, x.missing)}, .base = x.base};
}

IndexBounds sum(const IndexBounds& a, const IndexBounds& b) {
  const auto missing_in = [](const IndexBounds& x, const IndexBounds& other) {
    return may_be_missing(x) ? x.missing + std::max(other.value.high, other.missing) : -kInfinity;
  };
  const double missing = std::max(missing_in(a, b), missing_in(b, a));
  if (missing >= 0) return sum(merged(a), merged(b));
  return {a.value + b.value, a.residue + b.residue, missing, a.base + b.base,
          a.residue.is_bounded()   ? b.addend
          : b.residue.is_bounded() ? a.addend
                                   : ""};
}

IndexBounds scaled(const IndexBounds& given, double factor) {
  const IndexBounds x = factor > 0 ? given : merged(given);
  return {x.value * factor, x.residue * factor, factor > 0 ? x.missing * factor : -kInfinity};
}

IndexBounds either(IndexBounds a, IndexBounds b) {
  if (a.value.high < 0) std::swap(a, b);
  a.missing = std::max(a.missing, b.missing);
  if (b.value.high < 0) {
    a.missing = std::max(a.missing, b.value.high);
    return a;
  }
  return {hull(a.value, b.value), hull(a.residue, b.residue), a.missing, hull(a.base, b.base)};
}

IndexBounds wrapped(const IndexBounds& given, int64_t size, int64_t modulus) {
  IndexBounds x = merged(given);
  const IndexInterval rows = {0, static_cast<double>(size - 1)};
  if (x.value.low >= 0 && x.value.high <= rows.high) return x;
  if (size % modulus != 0) x = within(rows);
  x.value = rows;
  x.missing = -1;
  return x;
}

template <typename Function>
Bounds each(Bounds all, const Function& function) {
  for (IndexBounds& one : all) one = function(one);
  return all;
}

template <typename Function>
Bounds each(const Bounds& a, const Bounds& b, const Function& function) {
  Bounds all(std::max(a.size(), b.size()));
  for (size_t s = 0; s < all.size(); ++s) all[s] = function(a[s % a.size()], b[s % b.size()]);
  return all;
}

// The number that every element is, if there is one.
std::optional<double> number_of(const Bounds& x) {
  const bool is_number = x.size() == 1 && x[0].value.is_point() && !may_be_missing(x[0]);
  return is_number ? std::optional(x[0].value.low) : std::nullopt;
}

// Which elements of a tensor are asked about. To forget any part of it only widens the answer.
struct Query {
  BatchAxis samples;
  int64_t modulus = 1;
  // Only those at place `at` of this factor, where a slice has taken just one.
  BatchAxis sliced = {};
  int64_t at = 0;
  // Values whose matching elements are not negative, because a Select has tested them.
  std::vector<int> tested = {};
};

// Tests name values, whose numbers mean nothing in another frame.
Query untested(const Query& query) {
  return {query.samples, query.modulus, query.sliced, query.at};
}

// A graph, or the parts of the composite `call` of another frame.
struct GraphFrame {
  const Ir& ir;
  const GraphFrame* outer = nullptr;
  const Node* call = nullptr;
};

class BoundsAnalysis {
 public:
  explicit BoundsAnalysis(const Constants& constants) : constants_(constants) {}

  Bounds bound(const GraphFrame& frame, int value, const Query& query) {
    if (frame.call != nullptr && value < std::ssize(frame.call->inputs))
      return bound(*frame.outer, frame.call->inputs[value], untested(query));
    const DType dtype = frame.ir.type(value).dtype;
    if (dtype == DType::kBool) return settled({within({0, 1})}, query.modulus);
    if (!is_integer(dtype) || ++steps_ > kMostSteps) return settled(Bounds(1), query.modulus);
    Bounds all = of_node(frame, value, query);
    for (IndexBounds& one : all) {
      if (!frame.ir.producer(value).inputs.empty() && may_overflow(one, dtype)) one = {};
      if (std::ranges::count(query.tested, value) > 0) {
        one.missing = -kInfinity;
        one.value = {std::max(one.value.low, 0.0), std::max(one.value.high, 0.0)};
      }
    }
    return settled(std::move(all), query.modulus);
  }

  static Bounds settled(Bounds all, int64_t modulus) {
    for (IndexBounds& one : all) {
      if (modulus == 1) one.residue = {0, 0};
      if (!one.residue.is_bounded()) continue;
      one.base = one.residue;
      one.addend.clear();
    }
    return all;
  }

 private:
  // An index of 32 bits or more that has no bounds is taken to fit its type.
  static bool may_overflow(const IndexBounds& x, DType dtype) {
    if (!x.value.is_bounded()) return size_of(dtype) < 4;
    return x.value.low < static_cast<double>(lowest_of(dtype)) ||
           x.value.high > static_cast<double>(highest_of(dtype)) ||
           (may_be_missing(x) && lowest_of(dtype) == 0);
  }

  // The same question about the elements of an input that the result's elements are made from.
  static Query for_input(const Ir& ir, const Node& node, size_t slot, Query query) {
    const Rule rule = rule_of(ir, node);
    for (BatchAxis* axis : {&query.samples, &query.sliced}) {
      *axis = node.op->is(Movement::kReshape)
                  ? reshaped(*axis, ir.type(node.outputs[0]).shape, ir.type(node.inputs[0]).shape)
                  : in_operand(rule, rule.inputs[slot], in_indices(rule, rule.outputs[0], *axis));
    }
    if (node.op->moves_elements()) query.tested.clear();
    return query;
  }

  // An input of a binary op, or the number that stands in its place.
  Bounds operand(const GraphFrame& frame, const Node& node, size_t slot, const Query& query) {
    if (slot < node.inputs.size())
      return bound(frame, node.inputs[slot], for_input(frame.ir, node, slot, query));
    const double number = real_of(number_in(node.attrs, "other"));
    return settled({within({number, number})}, query.modulus);
  }

  Bounds of_node(const GraphFrame& frame, int value, const Query& query) {
    const Node& node = frame.ir.producer(value);
    const Op& op = *node.op;
    if (node.inputs.empty()) return of_source(frame.ir, node, query);
    if (op.is(Movement::kConcat) && !op.decomposes()) return of_join(frame, node, query);
    if (op.is(Movement::kSlice)) return of_slice(frame, node, query);
    if (op.is(Arithmetic::kArgExtreme)) {
      const int64_t choices = element_count(frame.ir.type(node.inputs[0]).shape) /
                              std::max<int64_t>(element_count(frame.ir.type(value).shape), 1);
      return {within({0, static_cast<double>(choices - 1)})};
    }
    if (node.op->moves_elements() && node.op->decomposes()) {
      const Decomposed parts = decompose_alone(*node.op, frame.ir.types(node.inputs), node.attrs);
      return bound({*parts.ir, &frame, &node}, parts.outputs[value - node.outputs[0]],
                   untested(query));
    }
    return of_elementwise(frame, node, query);
  }

  Bounds of_elementwise(const GraphFrame& frame, const Node& node, const Query& query) {
    const auto input = [&](size_t slot) { return operand(frame, node, slot, query); };
    const auto negated = [&](size_t slot) {
      return settled(each(input(slot), [](const IndexBounds& x) { return scaled(x, -1); }),
                     query.modulus);
    };
    if (node.op->is(kSameElements)) return input(0);
    switch (node.op->arithmetic) {
      case Arithmetic::kAdd:
        return each(input(0), input(1), sum);
      case Arithmetic::kSubtract:
        return each(input(0), negated(1), sum);
      case Arithmetic::kSubtractFrom:
        return each(negated(0), input(1), sum);
      case Arithmetic::kMultiply:
        return of_product(frame, node, query);
      case Arithmetic::kFloorDivide:
      case Arithmetic::kFloorMod:
        return of_division(frame, node, query);
      case Arithmetic::kMaximum:
      case Arithmetic::kMinimum:
        return clipped(input(0), input(1), node.op->is(Arithmetic::kMaximum));
      case Arithmetic::kSelect:
        return of_select(frame, node, query);
      case Arithmetic::kClip:
        if (node.inputs.size() == 1) return of_clip_by_numbers(frame, node, query);
        return clipped(clipped(input(0), input(1), true), input(2), false);
      case Arithmetic::kWrapIndex:
        return each(input(0), [&](const IndexBounds& x) {
          return wrapped(x, attr<int64_t>(node.attrs, "size"), query.modulus);
        });
      default:
        return Bounds(1);
    }
  }

  Bounds of_clip_by_numbers(const GraphFrame& frame, const Node& node, const Query& query) {
    Bounds all = bound(frame, node.inputs[0], {query.samples, query.modulus});
    for (const std::string limit : {"min", "max"}) {
      if (!node.attrs.contains(limit)) continue;
      const double number = real_of(number_in(node.attrs, limit));
      all = clipped(all, {within({number, number})}, limit == "min");
    }
    return all;
  }

  static Bounds clipped(const Bounds& x, const Bounds& limit, bool from_below) {
    return each(x, limit, [&](const IndexBounds& one, const IndexBounds& other) {
      const IndexInterval a = merged(one).value;
      const IndexInterval b = merged(other).value;
      return within(from_below ? IndexInterval{std::max(a.low, b.low), std::max(a.high, b.high)}
                               : IndexInterval{std::min(a.low, b.low), std::min(a.high, b.high)});
    });
  }

  // Modulo m, the product x * c depends only on x modulo m / gcd(m, c).
  Bounds of_product(const GraphFrame& frame, const Node& node, Query query) {
    for (const size_t slot : {1, 0}) {
      const std::optional<double> factor = number_of(operand(frame, node, slot, query));
      if (!factor || std::abs(*factor) > kMaxElements) continue;
      query.modulus /= std::gcd(query.modulus, static_cast<int64_t>(*factor));
      return each(operand(frame, node, 1 - slot, query),
                  [&](const IndexBounds& x) { return scaled(x, *factor); });
    }
    return Bounds(1);
  }

  Bounds of_division(const GraphFrame& frame, const Node& node, Query query) {
    const double divisor = number_of(operand(frame, node, 1, query)).value_or(0);
    if (divisor < 1 || divisor > kMaxElements) return Bounds(1);
    const auto divided = [&](IndexInterval x) {
      return IndexInterval{std::floor(x.low / divisor), std::floor(x.high / divisor)};
    };
    if (node.op->is(Arithmetic::kFloorDivide)) {
      return each(operand(frame, node, 0, query),
                  [&](const IndexBounds& x) { return within(divided(merged(x).value)); });
    }
    query.modulus = static_cast<int64_t>(divisor);
    return each(operand(frame, node, 0, query), [&](const IndexBounds& x) {
      const IndexInterval residue = merged(x).residue;
      const IndexInterval quotients = divided(residue);
      return within(residue.is_bounded() && quotients.is_point() ? residue + quotients * -divisor
                                                                 : IndexInterval{0, divisor - 1});
    });
  }

  // Indexing is written as where((a < 0) | (b < 0), ..., f(a, b)), so f sees no negative a or b.
  // Adds each such test to `tests`, and returns whether the condition is made of nothing else.
  bool find_sign_tests(const Ir& ir, int condition, std::vector<int>& tests) {
    const Node& node = ir.producer(condition);
    if (++steps_ > kMostSteps) return false;
    if (node.op->is(Arithmetic::kLess) && node.inputs.size() == 1 &&
        real_of(number_in(node.attrs, "other")) == 0) {
      tests.push_back(node.inputs[0]);
      return true;
    }
    if (!node.op->is(Arithmetic::kOr) || node.inputs.size() != 2) return false;
    const bool first = find_sign_tests(ir, node.inputs[0], tests);
    return find_sign_tests(ir, node.inputs[1], tests) && first;
  }

  Bounds of_select(const GraphFrame& frame, const Node& node, const Query& query) {
    // where(x < limit, limit, x) is a maximum, and the same with > a minimum.
    const Node& test = frame.ir.producer(node.inputs[0]);
    if ((test.op->is(Arithmetic::kLess) || test.op->is(Arithmetic::kGreater)) &&
        test.inputs == std::vector{node.inputs[2], node.inputs[1]}) {
      return clipped(operand(frame, node, 2, query), operand(frame, node, 1, query),
                     test.op->is(Arithmetic::kLess));
    }
    std::vector<int> tests;
    bool never = find_sign_tests(frame.ir, node.inputs[0], tests);
    Query otherwise = query;
    otherwise.tested.insert(otherwise.tested.end(), tests.begin(), tests.end());
    const Bounds if_true = operand(frame, node, 1, query);
    const Bounds if_false = operand(frame, node, 2, otherwise);
    // A negative number costs the bounds nothing, so the tests need no look.
    never &= number_of(if_true).value_or(0) >= 0;
    for (size_t i = 0; never && i < tests.size(); ++i)
      never = merged(bound(frame, tests[i], {})[0]).value.low >= 0;
    return never ? if_false : each(if_true, if_false, either);
  }

  Bounds of_slice(const GraphFrame& frame, const Node& node, const Query& query) {
    const Shape& shape = frame.ir.type(node.inputs[0]).shape;
    const int64_t axis = axis_of(node.attrs, shape.size());
    Query inner = for_input(frame.ir, node, 0, query);
    if (attr<int64_t>(node.attrs, "length") == 1 && shape[axis] > 1) {
      inner.sliced = {axis, 1, shape[axis], 1};
      inner.at = (attr<int64_t>(node.attrs, "start") + shape[axis]) % shape[axis];
    }
    return without_addend(bound(frame, node.inputs[0], inner));
  }

  Bounds of_join(const GraphFrame& frame, const Node& node, const Query& query) {
    const auto axis = attr<int64_t>(node.attrs, "axis");
    const bool takes_one = query.sliced.dim == axis && query.sliced.size == query.sliced.extent();
    Bounds all;
    int64_t end = 0;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const int64_t extent = frame.ir.type(node.inputs[slot]).shape[axis];
      const int64_t start = std::exchange(end, end + extent);
      if (takes_one && (query.at < start || query.at >= end)) continue;
      Query inner = for_input(frame.ir, node, slot, query);
      if (takes_one && extent > 1) {
        inner.sliced = {axis, 1, extent, 1};
        inner.at -= start;
      }
      const int64_t period = query.samples.period();
      if (query.samples.dim == axis && start % period == 0 && extent % period == 0)
        inner.samples = {axis, extent / period, query.samples.size, query.samples.inner};
      const Bounds part = bound(frame, node.inputs[slot], inner);
      all = all.empty() ? part : each(all, part, either);
    }
    return all;
  }

  // A slice leaves some of an input's elements unread, and those may be anything.
  static Bounds without_addend(Bounds all) {
    for (IndexBounds& one : all) one.addend.clear();
    return all;
  }

  Bounds of_source(const Ir& ir, const Node& node, const Query& query) const {
    const Shape& shape = ir.type(node.outputs[0]).shape;
    if (is_input(node)) return {{.addend = node.origin.name}};
    if (node.op->is(SourceKind::kFill)) {
      const double number = real_of(number_in(node.attrs, "value"));
      return {within({number, number})};
    }
    if (node.op->is(SourceKind::kIota))
      return of_elements(shape, query, [](int64_t place) { return place; });
    const auto array =
        node.op->is(SourceKind::kConstant) ? constants_.find(node.origin.name) : constants_.end();
    if (array == constants_.end()) return Bounds(1);
    const std::vector<int64_t> elements = array->second->values_as<int64_t>();
    return of_elements(shape, query, [&](int64_t place) { return elements[place]; });
  }

  template <typename Element>
  static Bounds of_elements(const Shape& shape, const Query& query, const Element& element) {
    const int64_t count = element_count(shape);
    const BatchAxis samples = reshaped(query.samples, shape, {count});
    const BatchAxis sliced = reshaped(query.sliced, shape, {count});
    Bounds all(samples.size, within({kInfinity, -kInfinity}));
    for (int64_t place = 0; place < count; ++place) {
      if (sliced && sliced.sample_at(place) != query.at) continue;
      IndexBounds& one = all[samples.sample_at(place)];
      const auto number = static_cast<double>(element(place));
      const auto residue = static_cast<double>(element(place) % query.modulus);
      one.value = hull(one.value, {number, number});
      one.residue = hull(one.residue, {residue, residue});
    }
    for (IndexBounds& one : all) {
      if (one.value.low > one.value.high) one = {};
    }
    return all;
  }

  const Constants& constants_;
  int steps_ = 0;
};

}  // namespace

std::vector<IndexBounds> bound_indices(const Ir& ir, const Constants& constants, int value,
                                       const BatchAxis& axis, int64_t modulus, int64_t wrap) {
  Bounds all = BoundsAnalysis(constants).bound({ir}, value, {axis, modulus});
  if (wrap != 0) all = each(all, [&](const IndexBounds& x) { return wrapped(x, wrap, modulus); });
  all = BoundsAnalysis::settled(std::move(all), modulus);
  all.resize(axis.size, IndexBounds(all[0]));
  return all;
}

}  // namespace shardwright::internal
