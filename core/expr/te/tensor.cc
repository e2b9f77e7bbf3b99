#include "core/expr/te/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/base/array.h"
#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/expr/te/nodes.h"

namespace shardwright {
namespace internal::te {
namespace {

// The reduction whose parts these are, in order and each perhaps rounded to 16 bits.
const Reduction* whole_reduction(const Exprs& elements) {
  const Reduction* whole = nullptr;
  for (size_t k = 0; k < elements.size(); ++k) {
    const Node* node = &Access::node(elements[k]);
    if (node->term.code == Code::kCast && is_half(node->term.type))
      node = &Access::node(node->args[0]);
    if (k == 0) whole = node->reduction.get();
    if (whole == nullptr || node->reduction.get() != whole || node->term.component != k)
      return nullptr;
  }
  return whole->values.size() == elements.size() ? whole : nullptr;
}

// The indices that a reduction varies with, in the order in which they are met.
void find_free_axes(const Exprs& exprs, const Axes& known, const Axes& bound,
                    std::set<const Node*>& seen, Axes& found) {
  for (const Expr& expr : exprs) {
    const Node& node = Access::node(expr);
    if (!seen.insert(&node).second) continue;
    const auto is_it = [&](const Axis& axis) { return &Access::node(axis) == &node; };
    const auto axis = std::ranges::find_if(known, is_it);
    if (axis != known.end() && std::ranges::none_of(bound, is_it) &&
        std::ranges::none_of(found, is_it)) {
      found.push_back(*axis);
    }
    find_free_axes(node.args, known, bound, seen, found);
    if (!node.reduction) continue;
    Axes inner = bound;
    inner.insert(inner.end(), node.reduction->axes.begin(), node.reduction->axes.end());
    std::set<const Node*> inside;
    find_free_axes({node.reduction->values}, known, inner, inside, found);
  }
}

class Definer {
 public:
  Definer(const std::string& name, const Axes& axes, Axes indices)
      : op_{.name = name, .axes = axes}, indices_(std::move(indices)) {}

  // `indices_` has what the expressions call each of the axes.
  Tensors run(Exprs elements) {
    for (const Axis& axis : op_.axes) op_.shape.push_back(variable_of(axis).range.size());
    check_shape(op_.shape, 0);
    for (const Expr& element : elements) {
      op_.dtypes.push_back(element.dtype());
      op_.depth = std::max(op_.depth, Access::node(element).depth);
    }
    if (const Reduction* whole = whole_reduction(elements)) {
      op_.folding = whole->folding;
      op_.reduce_axes = whole->axes;
      indices_.insert(indices_.end(), whole->axes.begin(), whole->axes.end());
      elements = Exprs(whole->values);
    }
    check_size();
    Flattener flat([this](const Expr& expr, Flattener& into) { return leaf(expr, into); });
    for (const Expr& element : elements) op_.results.push_back(flat.term_of(element));
    op_.terms = flat.terms();
    return outputs_of(std::make_shared<const Operation>(std::move(op_)));
  }

 private:
  void check_size() const {
    double steps = 1;
    for (const int64_t extent : op_.extents()) steps *= static_cast<double>(extent);
    if (indices_.size() < kMaxIndices && steps <= static_cast<double>(kMaxElements)) return;
    throw ValueError(fmt::format("\"{}\" is past the limits of {} axes and 2^48 steps", op_.name,
                                 kMaxIndices - 1));
  }

  int leaf(const Expr& expr, Flattener& flat) {
    const Node& node = Access::node(expr);
    if (node.reduction) return flat.term_of(hoisted(node));
    if (node.variable) return index(node, flat);
    const Tensor& tensor = node.tensor.value();
    Term term{Code::kLoad, tensor.dtype()};
    for (const Expr& subscript : node.args) term.args.push_back(flat.term_of(subscript));
    term.integer =
        std::ranges::find_if(op_.inputs,
                             [&](const Tensor& input) {
                               return key_of(input) == key_of(tensor) &&
                                      Access::boundary(input) == Access::boundary(tensor);
                             }) -
        op_.inputs.begin();
    if (term.integer == std::ssize(op_.inputs)) op_.inputs.push_back(tensor);
    return flat.add(term);
  }

  int index(const Node& node, Flattener& flat) const {
    for (int64_t k = std::ssize(indices_); k-- > 0;) {
      if (&Access::node(indices_[k]) != &node) continue;
      const int step = flat.add({.code = Code::kIndex, .integer = k});
      const int64_t first = node.variable->range.begin;
      if (first == 0) return step;
      return flat.add({Code::kAdd, DType::kInt64, {step, flat.add({.integer = first})}});
    }
    throw ValueError(fmt::format("\"{}\" uses the axis \"{}\", {}", op_.name, node.variable->name,
                                 node.variable->reduces
                                     ? "but does not reduce it. Name it in the reduction's axes."
                                     : "which is another tensor's"));
  }

  // An element of a new tensor that holds an inner reduction.
  Expr hoisted(const Node& node) {
    const Reduction& inner = *node.reduction;
    Axes found;
    std::set<const Node*> seen;
    find_free_axes(inner.values, indices_, inner.axes, seen, found);
    Axes free;
    Axes own;
    Exprs at;
    for (const Axis& axis : indices_) {
      if (std::ranges::none_of(found, [&](const Axis& each) { return each.is(axis); })) continue;
      const Range range = variable_of(axis).range;
      free.push_back(axis);
      own.push_back(Access::axis(axis.name(), {0, range.size()}, false));
      at.push_back(range.begin == 0 ? Expr(axis) : axis - range.begin);
    }
    Tensors& parts = hoisted_[&inner];
    if (parts.empty()) {
      parts = Definer(fmt::format("{}.{}{}", op_.name, describe(inner.folding.combiner),
                                  hoisted_.size()),
                      own, free)
                  .run(fold(inner.folding, inner.values, inner.axes));
    }
    return load(parts[node.term.component], at);
  }

  Operation op_;
  Axes indices_;
  std::map<const Reduction*, Tensors> hoisted_;
};

}  // namespace

Shape Operation::extents() const {
  Shape all = shape;
  for (const Axis& axis : reduce_axes) all.push_back(variable_of(axis).range.size());
  return all;
}

Term Operation::reduction(size_t part, const TermList& values) const {
  const int64_t folded = ((int64_t{1} << reduce_axes.size()) - 1) << shape.size();
  Term term{Code::kReduce, terms[results[part]].type, {values[part]}, folded, 0, folding.combiner};
  if (folding.reducer == nullptr) return term;
  term.args = values;
  term.reducer = folding.reducer;
  return sibling_of(term, part);
}

Tensors outputs_of(const std::shared_ptr<const Operation>& op) {
  Tensors outputs;
  for (size_t k = 0; k < op->dtypes.size(); ++k) outputs.push_back(Access::tensor(op, k));
  return outputs;
}

std::vector<std::shared_ptr<const Operation>> operations_behind(const Tensors& tensors) {
  std::vector<std::shared_ptr<const Operation>> order;
  std::set<const Operation*> seen;
  const std::function<void(const Tensors&)> visit = [&](const Tensors& next) {
    for (const Tensor& tensor : next) {
      if (!seen.insert(&op_of(tensor)).second) continue;
      visit(op_of(tensor).inputs);
      order.push_back(Access::op(tensor));
    }
  };
  visit(tensors);
  return order;
}

Expr load(const Tensor& tensor, const Exprs& subscripts) {
  if (subscripts.size() != tensor.shape().size()) {
    throw ValueError(fmt::format("\"{}\" has the shape {}, but is read with {} subscript(s)",
                                 tensor.name(), to_string(tensor.shape()), subscripts.size()));
  }
  Node node{
      .term = {Code::kLoad, tensor.dtype()}, .tensor = tensor, .depth = op_of(tensor).depth + 1};
  for (const Expr& subscript : subscripts) {
    if (!is_integer(subscript.dtype())) {
      throw TypeError(fmt::format(
          "a subscript of \"{}\" is {}, and must be an integer. Divide with //, or floor_divide.",
          tensor.name(), to_string(subscript.dtype())));
    }
    node.args.push_back(subscript.astype(DType::kInt64));
  }
  return Access::make(std::move(node));
}

Tensors define(const std::string& name, const Axes& axes, Exprs elements) {
  if (elements.empty() || elements.size() > kMaxComponents) {
    throw ValueError(fmt::format("\"{}\" must have from 1 to {} outputs, not {}", name,
                                 kMaxComponents, elements.size()));
  }
  return Definer(name, axes, axes).run(std::move(elements));
}

}  // namespace internal::te

namespace te {

const std::string& Tensor::name() const { return op_->name; }
const Shape& Tensor::shape() const { return op_->shape; }
DType Tensor::dtype() const { return op_->dtypes[output_]; }
const Axes& Tensor::axes() const { return op_->axes; }
const Axes& Tensor::reduce_axes() const { return op_->reduce_axes; }

Tensor Tensor::with_boundary(Boundary boundary) const {
  Tensor same = *this;
  same.boundary_ = boundary;
  return same;
}

Expr Tensor::operator()(const Exprs& subscripts) const {
  Expr element = internal::te::load(*this, subscripts);
  if (boundary_ != Boundary::kZero) return element;
  Exprs inside;
  for (const Expr& at : internal::te::Access::node(element).args)
    inside.push_back(at >= 0 && at < shape()[inside.size()]);
  return if_then_else(all(inside), element, false);
}

Tensor placeholder(const Shape& shape, DType dtype, std::string name) {
  internal::check_shape(shape, 0);
  using internal::te::Operation;
  return internal::te::Access::tensor(
      std::make_shared<const Operation>(Operation{std::move(name), shape, {dtype}}), 0);
}

Tensor compute(const Shape& shape, const std::function<Expr(const Axes&)>& element,
               const std::string& name) {
  return compute_all(
      shape, [&](const Axes& at) { return Exprs{element(at)}; }, name)[0];
}

Tensors compute_all(const Shape& shape, const std::function<Exprs(const Axes&)>& elements,
                    const std::string& name, const std::vector<std::string>& axis_names) {
  internal::check_shape(shape, 0);
  Axes axes;
  for (size_t d = 0; d < shape.size(); ++d) {
    axes.push_back(internal::te::Access::axis(
        d < axis_names.size() ? axis_names[d] : fmt::format("i{}", d), {0, shape[d]}, false));
  }
  return internal::te::define(name, axes, elements(axes));
}

}  // namespace te
}  // namespace shardwright
