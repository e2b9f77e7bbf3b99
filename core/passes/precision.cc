#include <algorithm>
#include <map>
#include <set>

#include "core/op/builders.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

constexpr DType kNarrow = DType::kBFloat16;

bool any_has(const Tensors& tensors, bool (*test)(DType)) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [test](const Tensor& tensor) { return test(tensor.dtype()); });
}

Tensors in_float64(Rewriter& rewriter, const Ir& ir, Node node) {
  Tensors inputs = rewriter.begin(node);
  const auto found = node.attrs.find("dtype");
  DType* dtype = found == node.attrs.end() ? nullptr : std::get_if<DType>(&found->second);
  if (dtype != nullptr) {
    if (is_float(*dtype)) *dtype = DType::kFloat64;
  } else if (is_float(ir.type(node.outputs[0]).dtype) && !any_has(inputs, is_float)) {
    // An op such as a division would otherwise make float32 of integers.
    for (Tensor& input : inputs) input = input.astype(DType::kFloat64);
  }
  return rewriter.reapply(std::move(node), inputs);
}

class Narrowing {
 public:
  Narrowing(Rewriter& rewriter, const Ir& ir, bool mixed, const ParameterTypes& held)
      : rewriter_(rewriter), ir_(ir), mixed_(mixed), held_(held) {}

  Tensors rewrite(const Node& node) {
    Tensors inputs = rewriter_.begin(node);
    if (is_parameter(node)) return parameter(node);
    if (mixed_ && node.op->is(kMatrix)) {
      for (Tensor& input : inputs) input = narrowed(input);
      return rewriter_.reapply(node, inputs);
    }
    if (node.op->is(kFree) && inputs.size() == 1 && is_packed(inputs[0]))
      return packed(rewriter_.reapply(node, inputs));
    // Each reader widens for itself, so that no float32 copy lasts from one to the next.
    for (Tensor& input : inputs) {
      if (is_packed(input)) input = input.astype(DType::kFloat32);
    }
    if (!any_has(inputs, is_half) && !(mixed_ && node.op->is(kLookup)))
      return rewriter_.copy(node, inputs);
    if (takes_halves(node)) return rewriter_.reapply(node, inputs);

    for (Tensor& input : inputs) input = converted(input, widen(input.dtype()));
    Tensors outputs = rewriter_.reapply(node, inputs);
    for (size_t k = 0; k + node.op->saved < outputs.size(); ++k) {
      if (outputs[k].dtype() != DType::kFloat32) continue;
      const DType asked = ir_.type(node.outputs[k]).dtype;
      if (is_half(asked)) {
        outputs[k] = outputs[k].astype(asked);
      } else if (mixed_ && !node.op->is(kWide)) {
        outputs[k] = outputs[k].astype(kNarrow);
      }
    }
    return outputs;
  }

 private:
  Tensors parameter(Node node) {
    const auto held = held_.find(attr<std::string>(node.attrs, "name"));
    if (held == held_.end()) return rewriter_.copy(node, {});
    const DType declared = ir_.type(node.outputs[0]).dtype;
    node.attrs["dtype"] = held->second;
    const Tensors made = rewriter_.reapply(std::move(node), {});
    return is_half(declared) ? Tensors{made[0].astype(declared)} : packed(made);
  }

  // A packed value has 16 bits, and stands for a float32 parameter or for a view of one.
  bool is_packed(const Tensor& x) const { return packed_.contains(TensorAccess::value(x)); }
  Tensors packed(Tensors values) {
    for (const Tensor& value : values) packed_.insert(TensorAccess::value(value));
    return values;
  }

  // Whether a node reads 16-bit floats as they are. A comparison must, as it rounds a number to the
  // type of its tensor.
  bool takes_halves(const Node& node) const {
    const auto gives_float = [&](int output) { return is_float(ir_.type(output).dtype); };
    return node.op->is(kFree) || node.op->is(kMatrix) || node.op->is(kTakesHalves) ||
           std::none_of(node.outputs.begin(), node.outputs.end(), gives_float);
  }

  // One bfloat16 copy of a value on each stage that multiplies by it.
  Tensor narrowed(const Tensor& x) {
    if (x.dtype() == kNarrow || (x.dtype() != DType::kFloat32 && !is_packed(x))) return x;
    Ir& ir = *rewriter_.ir();
    // A float32 adapter widens its input for itself. Its matmul shares the original with the rest.
    if (const Node& made = ir.producer(TensorAccess::value(x));
        made.op->is(kCasts) && ir.type(made.inputs[0]).dtype == kNarrow)
      return TensorAccess::make(rewriter_.ir(), made.inputs[0]);
    Tensor& copy = copies_[{TensorAccess::value(x), ir.origin->stage}];
    if (!copy) {
      copy = x.astype(kNarrow);
      ir.nodes.back().origin.recompute = ir.producer(TensorAccess::value(x)).origin.recompute;
    }
    return copy;
  }

  Rewriter& rewriter_;
  const Ir& ir_;
  bool mixed_;
  const ParameterTypes& held_;
  std::set<int> packed_;
  std::map<std::pair<int, int>, Tensor> copies_;
};

}  // namespace

Rewritten apply_precision(Ir ir, Precision precision, const ParameterTypes& held) {
  const bool is_settled =
      (precision == Precision::kFp32 || precision == Precision::kTf32) && held.empty() &&
      std::none_of(ir.values.begin(), ir.values.end(),
                   [](const Value& value) { return is_half(value.type.dtype); });
  Rewriter rewriter(ir);
  Narrowing narrowing(rewriter, ir, precision == Precision::kBf16Mixed, held);
  for (Node& node : ir.nodes) {
    if (is_settled) {
      rewriter.take(std::move(node), ir.values);
      continue;
    }
    rewriter.replace(node, precision == Precision::kFp64 ? in_float64(rewriter, ir, node)
                                                         : narrowing.rewrite(node));
  }
  return rewriter.finish();
}

}  // namespace shardwright::internal
