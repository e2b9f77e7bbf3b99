// Reverse-mode automatic differentiation, on the graph for one device and before any sharding.
//
// It visits the forward nodes from last to first. At each it sums what the node's readers have
// contributed to its outputs' gradients, and calls the op's own gradient function. For y = x @ w,
// that adds dx = dy @ w' and dw = x' @ dy. Every gradient that enters or leaves a node passes
// through an Identity that is `like` its forward value, so the backward pass is later sharded as
// the forward pass is.
#include <algorithm>
#include <utility>

#include "core/op/builders.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

class BackwardBuilder {
 public:
  explicit BackwardBuilder(std::shared_ptr<Ir> ir)
      : ir_(std::move(ir)),
        forward_nodes_(static_cast<int>(ir_->nodes.size())),
        values_(ir_->values.size()) {
    for (int n = 0; n < forward_nodes_; ++n) analyze(n);
    constexpr size_t kUsualGrowth = 7;
    ir_->nodes.reserve(kUsualGrowth * ir_->nodes.size());
    ir_->values.reserve(kUsualGrowth * ir_->values.size());
  }

  std::vector<Gradient> run(int loss) {
    if (!values_[loss].needs_gradient) return {};
    begin(ir_->producer(loss).origin);
    contribute(loss, filled(loss, 1));
    for (int n = forward_nodes_; n-- > 0;) {
      // This is a copy, as the list of nodes grows.
      const Node node = ir_->nodes[n];
      if (is_trainable(node) && node.outputs[0] == loss) finish_parameter(loss);
      if (node.op->is(kSource)) continue;
      propagate(node);
      // A parameter's gradient is finished as early as can be, so that its reduction starts early.
      for (int input : node.inputs) {
        if (--values_[input].unseen_reads == 0 && input != loss &&
            is_trainable(ir_->producer(input))) {
          finish_parameter(input);
        }
      }
    }
    return gradients_;
  }

 private:
  struct ValueState {
    bool needs_gradient = false;
    bool from_input = false;
    DType grad_type = DType::kFloat32;
    int unseen_reads = 0;
    std::map<int, Tensor> sums;  // By stage, so that each stage sends one tensor.
  };

  void analyze(int n) {
    Node& node = ir_->nodes[n];
    node.origin.family = n;
    bool needs = is_trainable(node);
    bool from_input = is_input(node);
    for (int input : node.inputs) {
      ++values_[input].unseen_reads;
      needs |= values_[input].needs_gradient;
      from_input |= values_[input].from_input;
    }
    for (int output : node.outputs) {
      const DType dtype = ir_->type(output).dtype;
      values_[output].needs_gradient = needs && is_float(dtype) && !node.op->is(kDetached);
      values_[output].from_input = from_input;
      // Weight gradients are summed in float32, even those of a weight's bfloat16 copy.
      values_[output].grad_type = node.op->is(kCasts) && !from_input ? widen(dtype) : dtype;
    }
    // A variable's new value stands for the variable, not for what was assigned to it.
    for (const auto& [variable, value] : assignments_of(node))
      values_[value].needs_gradient = values_[variable].needs_gradient;
  }

  void begin(Origin origin) {
    origin.role = Role::kBackward;
    origin.recompute = false;
    ir_->origin = std::move(origin);
  }

  Tensor filled(int value, double fill) {
    const Attrs attrs = {
        {"shape", ir_->type(value).shape}, {"dtype", values_[value].grad_type}, {"value", fill}};
    return apply(ir_, {.op = &builtin_op("Full"), .attrs = attrs})[0];
  }

  Tensor apply_like(std::string_view op, const Tensors& inputs, int like, Attrs attrs = {}) {
    return apply(ir_, {.op = &builtin_op(op),
                       .attrs = std::move(attrs),
                       .inputs = values_of(inputs),
                       .like = like})[0];
  }

  // A sum of gradients belongs to no family, since it is for all the readers of `value`.
  Tensor add(int value, const Tensor& a, const Tensor& b) {
    const int family = std::exchange(ir_->origin->family, -1);
    Tensor sum = apply_like("Add", {a, b}, value);
    ir_->origin->family = family;
    return sum;
  }

  void contribute(int value, const Tensor& grad) {
    Tensor& sum = values_[value].sums[ir_->origin->stage];
    sum = sum ? add(value, sum, grad) : grad;
  }

  // The whole gradient of `value`, on the current stage; empty if it has none.
  Tensor total(int value) {
    Tensor sum;
    for (const auto& [stage, part] : values_[value].sums) sum = sum ? add(value, sum, part) : part;
    return sum;
  }

  void finish_parameter(int value) {
    begin(ir_->producer(value).origin);
    if (const Tensor sum = total(value)) {
      // An importer leaves this on a parameter whose training it cannot vouch for.
      if (const Node& parameter = ir_->producer(value); parameter.attrs.contains("refusal")) {
        throw PlanError(describe(parameter.origin.location) +
                        attr<std::string>(parameter.attrs, "refusal"));
      }
      const Tensor whole = apply_like("Identity", {sum}, value, {{"complete", true}});
      gradients_.push_back({value, TensorAccess::value(whole)});
    }
  }

  void propagate(const Node& node) {
    const std::vector<int> results(node.outputs.begin(), node.outputs.end() - node.op->saved);
    if (std::all_of(results.begin(), results.end(),
                    [&](int v) { return values_[v].sums.empty(); })) {
      return;
    }
    if (!node.op->gradient_fn) throw PlanError(describe(node.origin) + ": it has no gradient");
    begin(node.origin);
    Backward backward{tensors_of(ir_, node.inputs), tensors_of(ir_, node.outputs), {}, node.attrs};
    for (int input : node.inputs) {
      backward.grad_types.push_back(values_[input].grad_type);
      backward.needed.push_back(values_[input].needs_gradient);
    }
    for (int result : results) {
      const Tensor sum = total(result);
      backward.grads.push_back(apply_like("Identity", {sum ? sum : filled(result, 0)}, result));
    }
    const Tensors grads = node.op->gradient_fn(backward);
    for (size_t i = 0; i < grads.size(); ++i) {
      const int input = node.inputs[i];
      if (!values_[input].needs_gradient) continue;
      if (!grads[i]) {
        throw PlanError(describe(node.origin) + ": input " + std::to_string(i) +
                        " depends on a trainable parameter, but this op gives it no gradient. Make "
                        "that parameter not trainable.");
      }
      contribute(input,
                 apply_like("Identity", {converted(grads[i], values_[input].grad_type)}, input));
    }
  }

  std::shared_ptr<Ir> ir_;
  int forward_nodes_;
  std::vector<ValueState> values_;
  std::vector<Gradient> gradients_;
};

}  // namespace

std::vector<Gradient> differentiate(const std::shared_ptr<Ir>& ir, int loss) {
  return BackwardBuilder(ir).run(loss);
}

}  // namespace shardwright::internal
