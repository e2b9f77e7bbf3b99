#include "parallel/search/op_profile.h"

#include <algorithm>

#include "core/op/op.h"
#include "core/ops/convolution_sizes.h"
#include "core/passes/passes.h"
#include "kernels/library/attention.h"
#include "kernels/library/blockwise_attention.h"
#include "parallel/layout/node_sharding.h"
#include "parallel/optimize/rematerialize.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

bool is_attention(const Node& node) {
  return node.op->is(kFusedAttention) || node.op->is(kFusedAttentionGrad);
}

double value_bytes(const Ir& ir, int value) { return static_cast<double>(ir.type(value).bytes()); }

// A node with fresh inputs, which are the graph's first values.
struct IsolatedNode {
  std::shared_ptr<Ir> ir = std::make_shared<Ir>();
  std::vector<int> outputs;
  std::vector<int> gradients;

  void advance(Rewritten next) {
    for (int& value : outputs) value = next.map[value];
    for (int& value : gradients) value = next.map[value];
    ir = std::move(next.ir);
  }
  void decompose(Decomposition which) {
    if (has_composites(*ir, which)) advance(decompose_composites(std::move(*ir), which));
  }
};

IsolatedNode isolate(const Ir& ir, const Node& node, const std::vector<bool>& wanted,
                     Precision precision) {
  IsolatedNode alone;
  Node copy{.op = node.op, .attrs = node.attrs, .body = node.body, .origin = node.origin};
  const bool retyped =
      node.op->is(kMatrix) && precision != Precision::kFp32 && precision != Precision::kTf32;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    TensorType type = ir.type(node.inputs[i]);
    if (retyped && type.dtype == DType::kFloat32)
      type.dtype = precision == Precision::kFp64 ? DType::kFloat64 : DType::kBFloat16;
    const Attrs attrs = {{"name", std::to_string(i)}, {"trainable", static_cast<bool>(wanted[i])}};
    copy.inputs.push_back(
        alone.ir->append({.op = &builtin_op("Parameter"), .attrs = attrs}, {type})[0]);
  }
  alone.ir->origin = node.origin;
  alone.outputs = retyped ? values_of(internal::apply(alone.ir, std::move(copy)))
                          : alone.ir->append(std::move(copy), ir.types(node.outputs));
  alone.outputs.resize(alone.outputs.size() - node.op->saved);
  return alone;
}

// Follows the sharding of one index through a composite's parts, and counts the collectives where
// they cannot keep it.
InnerTraffic follow_sharding(const Ir& ir, const std::vector<Rule>& rules, const Rule& outer,
                             int index) {
  InnerTraffic traffic;
  std::vector<int> sharded_dim(ir.values.size(), -1);
  const auto dim_of = [](const Rule::Dims& dims, int wanted) {
    const auto found = std::ranges::find_if(
        dims, [&](const std::vector<int>& dim) { return std::ranges::count(dim, wanted) > 0; });
    return found == dims.end() ? -1 : static_cast<int>(found - dims.begin());
  };
  const auto exchange = [&](int value) {
    ++traffic.collectives;
    traffic.bytes += value_bytes(ir, value);
  };
  for (size_t i = 0; i < outer.inputs.size(); ++i) sharded_dim[i] = dim_of(outer.inputs[i], index);
  for (size_t n = 0; n < rules.size(); ++n) {
    const Node& node = ir.nodes[n];
    int own = -1;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      const int dim = sharded_dim[node.inputs[slot]];
      if (dim < 0) continue;
      const int met = rules[n].inputs[slot][dim][0];
      if (rules[n].indices[met].shardable && (own < 0 || own == met)) {
        own = met;
      } else {
        exchange(node.inputs[slot]);
      }
    }
    for (size_t k = 0; k < node.outputs.size() && own >= 0; ++k) {
      sharded_dim[node.outputs[k]] = dim_of(rules[n].outputs[k], own);
      if (sharded_dim[node.outputs[k]] < 0) exchange(node.outputs[k]);
    }
  }
  return traffic;
}

// Under mixed precision, one more node rounds the result.
int count_pointwise_nodes(const Ir& ir, Precision precision) {
  int count = precision == Precision::kBf16Mixed ? 1 : 0;
  for (const Node& node : ir.nodes) {
    if (node.origin.role != Role::kForward || node.op->is(kSource) || is_free(ir, node)) continue;
    if (!can_rematerialize(node)) return 0;
    ++count;
  }
  return count;
}

// Adds up the work of a decomposed node, and finds what it saves for the backward pass.
class WorkCounter {
 public:
  WorkCounter(const IsolatedNode& alone, const PlanOptions& options, OpProfile& profile)
      : ir_(*alone.ir),
        options_(options),
        profile_(profile),
        roots_(ir_.values.size()),
        uses_(ir_.values.size()) {
    for (const Node& node : ir_.nodes) {
      const bool is_view = is_free(ir_, node) && !node.inputs.empty();
      for (int output : node.outputs) roots_[output] = is_view ? roots_[node.inputs[0]] : output;
      if (!is_free(ir_, node) && !node.op->is(kSource)) count(node);
    }
    for (size_t i = 0; i < profile.rule.inputs.size(); ++i)
      profile.saves_input.push_back(uses_[i].saved);
    for (int output : alone.outputs) {
      profile.saves_output.push_back(uses_[roots_[output]].saved &&
                                     !ir_.producer(roots_[output]).op->is(kSource));
      uses_[roots_[output]].outside = true;
    }
    for (int gradient : alone.gradients) uses_[roots_[gradient]].outside = true;
    for (int value = 0; value < std::ssize(uses_); ++value) count_traffic(value);
  }

 private:
  struct ValueReads {
    bool saved = false;
    bool by_library = false;
    bool by_loops = false;
    bool outside = false;
  };

  PassWork& work_of(const Node& node) const {
    return node.origin.role == Role::kForward ? profile_.forward : profile_.backward;
  }

  void count(const Node& node) {
    PassWork& work = work_of(node);
    for (int input : node.inputs) {
      ValueReads& uses = uses_[roots_[input]];
      uses.saved |= node.origin.role != ir_.producer(roots_[input]).origin.role;
      (is_generated(node) ? uses.by_loops : uses.by_library) = true;
    }
    if (is_attention(node)) {
      count_attention(node, work);
    } else if (node.op->is(kConvolves)) {
      const Shape sizes =
          Convolution(node.attrs, ir_.type(node.inputs[0]).shape, ir_.type(node.inputs[1]).shape,
                      ir_.type(node.outputs[0]).shape)
              .as_product();
      const std::vector<double> s(sizes.begin(), sizes.end());
      work.matmuls.push_back({s[0], s[1], s[2], s[3]});
    } else if (is_generated(node)) {
      work.operations += operations_of(*node.body);
    } else if (node.body && !node.op->is(kLookup)) {
      const Rule rule = rule_of(ir_, node);
      const auto size = [&](const std::vector<int>& indices) {
        double product = 1;
        for (int index : indices) product *= static_cast<double>(rule.indices[index].extent);
        return product;
      };
      const MatmulIndices by = matmul_indices(rule);
      work.matmuls.push_back({size(by.batch), size(by.m), size(by.n), size(by.k)});
    }
    if (!is_generated(node)) ++work.launches;
  }

  // It follows kernels/library/attention.cc, as the plan will.
  void count_attention(const Node& node, PassWork& work) {
    const AttentionSpec spec = AttentionSpec::from(node.attrs);
    const auto& [dtype, q] = ir_.type(node.inputs[0]);
    const Shape& v = ir_.type(node.inputs[2]).shape;
    const bool is_gradient = node.op->is(kFusedAttentionGrad);
    profile_.keys = spec.band_width(v[1]);
    if (element_count(q) == 0 || element_count(v) == 0) return;
    if (why_attention_is_blockwise(ir_, node, target_of(options_)).empty()) {
      // The gradient has five matmuls to the forward pass's two.
      work.attention_flops +=
          static_cast<double>(attention_flops(spec, q, v)) * (is_gradient ? 2.5 : 1);
      return;
    }
    const BlockwiseWork blocks =
        blockwise_work(spec, BlockwiseSizes::of_heads(q, v), dtype, is_gradient);
    work.matmuls.insert(work.matmuls.end(), blocks.matmuls.begin(), blocks.matmuls.end());
    work.bytes += blocks.bytes;
    work.operations += blocks.operations;
    profile_.scratch_bytes =
        std::max(profile_.scratch_bytes, static_cast<double>(blocks.temporary_bytes));
  }

  // Generated kernels fuse, so an inner value reaches memory only if something else touches it.
  void count_traffic(int value) {
    const Node& node = ir_.producer(value);
    const ValueReads& uses = uses_[value];
    if (uses.outside || node.op->is(kSource) || is_free(ir_, node)) return;
    const double bytes = value_bytes(ir_, value);
    if (uses.saved) profile_.saved_bytes += bytes;
    if (!uses.saved && !uses.by_library && is_generated(node)) return;
    if (!uses.saved && (node.origin.role != Role::kForward || profile_.backward.launches == 0))
      profile_.scratch_bytes += bytes;
    work_of(node).bytes += bytes * ((is_generated(node) ? 1 : 0) + (uses.by_loops ? 1 : 0));
  }

  const Ir& ir_;
  const PlanOptions& options_;
  OpProfile& profile_;
  std::vector<int> roots_;  // What each value is a view of.
  std::vector<ValueReads> uses_;
};

}  // namespace

bool has_index(const Rule::Dims& dims, int index) {
  return std::ranges::any_of(
      dims, [&](const std::vector<int>& dim) { return std::ranges::count(dim, index) > 0; });
}

MatmulIndices matmul_indices(const Rule& rule) {
  MatmulIndices by;
  for (int index = 0; index < std::ssize(rule.indices); ++index) {
    const bool in_a = has_index(rule.inputs[0], index);
    const bool in_b = has_index(rule.inputs[1], index);
    const bool in_result = has_index(rule.outputs[0], index);
    // A convolution's image is not summed over. Its positions are those of the result.
    if (in_a && !in_b && !in_result && !rule.indices[index].shardable) continue;
    (!in_result ? by.k : in_a && in_b ? by.batch : in_b ? by.n : by.m).push_back(index);
  }
  return by;
}

OpProfile profile_op(const Ir& ir, const Node& node, const std::vector<bool>& wanted,
                     const PlanOptions& options) {
  OpProfile result{.rule = rule_of(ir, node)};
  IsolatedNode alone = isolate(ir, node, wanted, options.precision);
  alone.decompose(Decomposition::kNoGradient);
  const auto is_real = [&](int value) { return is_float(alone.ir->type(value).dtype); };
  if (const auto first = std::ranges::find_if(alone.outputs, is_real);
      first != alone.outputs.end()) {
    for (const Gradient& gradient : differentiate(alone.ir, *first))
      alone.gradients.push_back(gradient.value);
  }
  alone.decompose(Decomposition::kAll);
  result.inner.resize(result.rule.indices.size());
  if (node.op->decomposes()) {
    std::vector<Rule> rules;
    for (const Node& part : alone.ir->nodes) {
      if (part.origin.role == Role::kForward)
        rules.push_back(part.inputs.empty() ? Rule() : rule_of(*alone.ir, part));
    }
    for (int index = 0; index < std::ssize(result.inner); ++index)
      result.inner[index] = follow_sharding(*alone.ir, rules, result.rule, index);
  }
  const WorkCounter counter(alone, options, result);
  result.pointwise_nodes = count_pointwise_nodes(*alone.ir, options.precision);
  return result;
}

}  // namespace shardwright::internal
