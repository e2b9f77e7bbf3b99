#include "core/expr/te/gradient.h"

#include <algorithm>
#include <numbers>
#include <set>

#include "core/base/promotion.h"

namespace shardwright::internal::te {
namespace {

using shardwright::te::compute;
using shardwright::te::compute_all;
using Slope = std::optional<Expr>;  // Nothing stands for 0.

bool is_one(const Expr& x) {
  return Access::node(x).term.code == Code::kConstant && Access::node(x).term.real == 1;
}

// A factor of 1 is left out, so that the gradient of a product is itself recognised as a product.
Expr times(const Expr& a, const Expr& b) { return is_one(a) ? b : is_one(b) ? a : a * b; }
Slope sum_of_terms(const Slope& a, const Slope& b) { return a && b ? *a + *b : a ? a : b; }

// The partial derivative of y = f(x...) by argument `k`.
Slope partial(Code code, const Exprs& x, const Expr& y, size_t k) {
  const Expr& a = x[0];
  const Expr& b = x.back();
  const auto number = [&](double value) { return Expr(value).astype(y.dtype()); };
  switch (code) {
    case Code::kNeg:
      return number(-1);
    case Code::kAbs:
      return (a > 0).astype(y.dtype()) - (a < 0).astype(y.dtype());
    case Code::kExp:
      return y;
    case Code::kLog:
      return 1 / a;
    case Code::kSqrt:
      return 0.5 / y;
    case Code::kTanh:
      return 1 - y * y;
    case Code::kErf:
      return 2 * std::numbers::inv_sqrtpi * exp(-a * a);
    case Code::kSin:
      return cos(a);
    case Code::kCos:
      return -sin(a);
    case Code::kTan:
      return 1 + y * y;
    case Code::kAtan:
      return 1 / (1 + a * a);
    case Code::kLog1p:
      return 1 / (1 + a);
    case Code::kExpm1:
      return y + 1;
    case Code::kAdd:
      return number(1);
    case Code::kSub:
      return number(k == 0 ? 1 : -1);
    case Code::kMul:
      return x[1 - k];
    case Code::kDiv:
      return k == 0 ? 1 / b : -y / b;
    case Code::kFloorMod:
      return k == 0 ? number(1) : -floor_divide(a, b);
    case Code::kPow:
      return k == 0 ? if_then_else(b == 0, 0, b * pow(a, b - 1))
                    : if_then_else(a == 0, 0, y * log(a));
    case Code::kAtan2:
      return (k == 0 ? b : -a) / (a * a + b * b);
    default:
      return std::nullopt;
  }
}

// A choice picks among its branches' slopes, so a NaN in the one not taken does no harm. Ties in an
// extreme share.
Slope slope_of(const Term& term, const Exprs& x, const Expr& y, const std::vector<Slope>& slopes) {
  const auto slope = [&](size_t k) {
    return slopes[term.args[k]].value_or(Expr(0).astype(y.dtype()));
  };
  if (term.code == Code::kCast) return slope(0).astype(widen(term.type));
  if (term.code == Code::kSelect) return if_then_else(x[0], slope(1), slope(2));
  if (term.code == Code::kMax || term.code == Code::kMin) {
    return if_then_else(
        x[0] == x[1], (slope(0) + slope(1)) * 0.5,
        if_then_else(term.code == Code::kMax ? x[0] > x[1] : x[0] < x[1], slope(0), slope(1)));
  }
  Slope sum;
  for (size_t k = 0; k < x.size(); ++k) {
    const Slope factor = slopes[term.args[k]] ? partial(term.code, x, y, k) : std::nullopt;
    if (factor) sum = sum_of_terms(sum, times(slope(k), *factor));
  }
  return sum;
}

// The derivative of each of an operation's terms by one of its loads.
std::vector<Slope> slopes_by(const Operation& op, int load, Expander& values) {
  std::vector<Slope> slopes(op.terms.size());
  slopes[load] = Expr(1).astype(widen(op.terms[load].type));
  for (int t = load + 1; t < std::ssize(op.terms); ++t) {
    const Term& term = op.terms[t];
    if (is_float(term.type) &&
        std::ranges::any_of(term.args, [&](int arg) { return slopes[arg].has_value(); }))
      slopes[t] = slope_of(term, values(term.args), values(t), slopes);
  }
  return slopes;
}

Exprs elements_of(const Tensors& tensors, const Exprs& at) {
  Exprs elements;
  for (const Tensor& tensor : tensors) elements.push_back(load(tensor, at));
  return elements;
}

// The outputs of a reduction with a function of its own, as steps that each combine two halves.
Tensors as_tree(const Operation& op) {
  Shape shape = op.extents();
  Tensors level = compute_all(
      shape,
      [&](const Axes& at) {
        return values_at(op, {at.begin(), at.end()});
      },
      op.name);
  for (size_t d = shape.size(); d-- > op.shape.size();) {
    while (shape[d] > 1) {
      const int64_t length = shape[d];
      shape[d] = (length + 1) / 2;
      level = compute_all(
          shape,
          [&](const Axes& axes) {
            Exprs at(axes.begin(), axes.end());
            const Exprs low = elements_of(level, at);
            at[d] = at[d] + shape[d];
            Exprs both = combine(op.folding, low, elements_of(level, at));
            for (size_t k = 0; k < both.size() && length % 2 == 1; ++k)
              both[k] = if_then_else(at[d] < length, both[k], low[k]);
            return both;
          },
          op.name);
    }
  }
  return compute_all(
      op.shape,
      [&](const Axes& axes) {
        Exprs at(axes.begin(), axes.end());
        at.resize(shape.size(), 0);
        return elements_of(level, at);
      },
      op.name);
}

class Differentiator {
 public:
  explicit Differentiator(const Tensors& inputs) {
    for (const Tensor& input : inputs) wanted_.insert(key_of(input));
  }

  void run(const Tensors& outputs, const Tensors& heads) {
    const auto order = operations_behind(outputs);
    for (size_t k = 0; k < outputs.size(); ++k) parts_[key_of(outputs[k])].push_back(heads[k]);
    for (const auto& op : order) {
      if (std::ranges::none_of(op->inputs, [&](const Tensor& x) { return is_wanted(x); })) continue;
      for (const Tensor& output : outputs_of(op)) wanted_.insert(key_of(output));
    }
    for (auto op = order.rbegin(); op != order.rend(); ++op) propagate(*op);
  }

  Tensor total(const Tensor& tensor) {
    const Tensors& parts = parts_[key_of(tensor)];
    if (parts.size() == 1) return parts[0];
    return compute(
        tensor.shape(),
        [&](const Axes& at) {
          Slope sum;
          for (const Tensor& part : parts) sum = sum_of_terms(sum, part(at));
          return sum.value_or(Expr(0).astype(widen(tensor.dtype())));
        },
        tensor.name() + ".grad");
  }

 private:
  bool is_wanted(const Tensor& x) const {
    return is_float(x.dtype()) && wanted_.contains(key_of(x));
  }

  void propagate(const std::shared_ptr<const Operation>& op) {
    const Tensors outputs = outputs_of(op);
    std::map<size_t, Tensor> heads;
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (is_wanted(outputs[k]) && !parts_[key_of(outputs[k])].empty())
        heads.emplace(k, total(outputs[k]));
    }
    if (op->is_placeholder() || leaves_.contains(op.get()) || heads.empty() ||
        element_count(op->extents()) == 0)
      return;
    if (op->folding.reducer != nullptr) return propagate_through_tree(*op, heads);
    const bool is_extreme = op->folding.combiner != Combiner::kSum;
    for (auto& [k, head] : heads) {
      if (is_extreme) head = shared_among_ties(outputs[k], head);
    }
    for (int t = 0; t < std::ssize(op->terms); ++t) {
      if (op->terms[t].code != Code::kLoad || !is_wanted(op->inputs[op->terms[t].integer]))
        continue;
      bool varies = false;
      const Tensor part = scatter(*op, t, [&](const Exprs& indices) {
        Expander values(op->terms, op->inputs, [&](int64_t k) { return indices[k]; });
        const std::vector<Slope> slopes = slopes_by(*op, t, values);
        const Exprs at(indices.begin(), indices.begin() + std::ssize(op->shape));
        Slope sum;
        for (const auto& [k, head] : heads) {
          const Slope& slope = slopes[op->results[k]];
          if (!slope) continue;
          const Expr product = times(load(head, at).astype(slope->dtype()), *slope);
          sum = sum_of_terms(
              sum, is_extreme ? if_then_else(wins(outputs[k], indices), product, 0) : product);
        }
        varies = sum.has_value();
        return sum.value_or(0).astype(widen(op->terms[t].type));
      });
      if (varies) parts_[key_of(op->inputs[op->terms[t].integer])].push_back(part);
    }
  }

  void propagate_through_tree(const Operation& op, const std::map<size_t, Tensor>& heads) {
    const Tensors tree = as_tree(op);
    Differentiator inner({});
    for (const Tensor& input : op.inputs) {
      if (is_wanted(input)) inner.wanted_.insert(key_of(input));
    }
    for (const Tensor& input : op.inputs) inner.leaves_.insert(&op_of(input));
    Tensors outputs;
    Tensors given;
    for (const auto& [k, head] : heads) {
      outputs.push_back(tree[k]);
      given.push_back(head);
    }
    inner.run(outputs, given);
    for (const TensorKey& key : inner.wanted_) {
      if (!inner.leaves_.contains(key.first)) continue;
      parts_[key].insert(parts_[key].end(), inner.parts_[key].begin(), inner.parts_[key].end());
    }
  }

  // Whether the value at these indices is the extreme.
  static Expr wins(const Tensor& extreme, const Exprs& indices) {
    const Expr value = values_at(op_of(extreme), indices)[Access::output(extreme)];
    const Exprs at(indices.begin(), indices.begin() + std::ssize(extreme.shape()));
    return value.astype(extreme.dtype()) == load(extreme, at);
  }

  static Tensor shared_among_ties(const Tensor& extreme, const Tensor& head) {
    const Operation& op = op_of(extreme);
    return compute(
        op.shape,
        [&](const Axes& at) {
          Exprs indices(at.begin(), at.end());
          Axes folded;
          for (const Axis& axis : op.reduce_axes)
            indices.push_back(
                folded.emplace_back(shardwright::te::reduce_axis(variable_of(axis).range.size())));
          return head(at) / maximum(reduce_sum(wins(extreme, indices), folded), 1);
        },
        op.name + ".share");
  }

  std::set<TensorKey> wanted_;
  std::set<const Operation*> leaves_;  // Gradients stop at these.
  std::map<TensorKey, Tensors> parts_;
};

}  // namespace

Tensors gradients(const Tensors& outputs, const Tensors& heads, const Tensors& inputs) {
  Differentiator differentiator(inputs);
  differentiator.run(outputs, heads);
  Tensors results;
  for (const Tensor& input : inputs) results.push_back(differentiator.total(input));
  return results;
}

}  // namespace shardwright::internal::te
