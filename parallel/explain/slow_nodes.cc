#include "parallel/explain/slow_nodes.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/op/op.h"
#include "core/ops/attention_spec.h"
#include "parallel/chunking/logits.h"

namespace shardwright::internal {
namespace {

class SlowNodeFinder {
 public:
  explicit SlowNodeFinder(const SpmdGraph& spmd) : spmd_(spmd), is_fed_(spmd.values.size()) {
    for (const SpmdPort& port : spmd.ports) {
      if (port.kind == PortKind::kFeed && !port.name.starts_with('$')) is_fed_[port.value] = true;
    }
  }

  std::vector<SlowNode> run() {
    for (const SpmdNode& each : spmd_.nodes) {
      const Node& node = each.node;
      if (node.origin.role != Role::kForward) continue;
      if (std::ranges::any_of(node.inputs, [&](int input) { return is_fed_[input]; })) {
        for (const int output : node.outputs) is_fed_[output] = true;
      }
      if (node.op->is(kFusedAttention)) check_masks(node);
      if (!node.body || !node.op->is(kBilinear)) continue;
      check_type(node);
      if (is_fed_[node.inputs[0]] && is_fed_[node.inputs[1]]) check_scores(node);
    }
    return std::move(found_);
  }

 private:
  Shape shape_of(int value) const { return global_shape(spmd_.values[value].layout); }

  int64_t local_bytes(int value) const {
    const SpmdValue& made = spmd_.values[value];
    return element_count(local_shape(made.layout, {})) * size_of(made.dtype);
  }

  // Whether the last two dimensions are long enough for their product to matter.
  bool is_quadratic(int value) const {
    constexpr int64_t kLongSequence = 256;
    const Shape shape = shape_of(value);
    return shape.size() >= 2 && std::min(shape.back(), shape[shape.size() - 2]) >= kLongSequence;
  }

  void check_type(const Node& node) {
    if (node.origin.pure || is_float(spmd_.values[node.outputs[0]].dtype)) return;
    found_.push_back({.kind = "library_fallback",
                      .node = node.origin.name,
                      .why = "it runs as plain loops, because BLAS multiplies only floats",
                      .remedy = "Convert its operands to floats."});
  }

  void check_masks(const Node& node) {
    const AttentionSpec spec = AttentionSpec::from(node.attrs);
    for (const AttentionInput input : {AttentionInput::kMask, AttentionInput::kBias}) {
      if (!spec.has(input)) continue;
      int value = node.inputs[spec.slot(input, kAttentionOperands)];
      if (!is_quadratic(value)) continue;
      const int64_t bytes = local_bytes(value);
      // Layers that share a mask each have their own view of it.
      for (int n = spmd_.values[value].node;
           n >= 0 && spmd_.nodes[n].free && !spmd_.nodes[n].node.inputs.empty();
           n = spmd_.values[value].node) {
        value = spmd_.nodes[n].node.inputs[0];
      }
      found_.push_back(
          {.kind = "dense_attention_mask",
           .node = node.origin.name,
           .why = fmt::format("it reads a dense {}, whose memory is quadratic in the sequence",
                              input == AttentionInput::kMask ? "mask" : "bias"),
           .remedy = "If it only hides keys, give attention causal=, window=, key_mask= or "
                     "documents= instead.",
           .extra_bytes = masks_.insert(value).second ? bytes : 0});
    }
  }

  // Scores are a quadratic matmul of two activations. They are attention's if an exponential of
  // them goes into another matmul.
  void check_scores(const Node& matmul) {
    const int scores = matmul.outputs[0];
    const int64_t size = element_count(shape_of(scores));
    if (!is_quadratic(scores) || size <= element_count(shape_of(matmul.inputs[0]))) return;
    if (!readers_) readers_.emplace(spmd_);
    const auto is_exp = [](const Term& term) { return term.code == Code::kExp; };
    bool has_exp = false;
    int64_t bytes = 0;  // Of the weights that the second matmul reads.
    std::set<int> pending = {scores};
    for (; !pending.empty(); pending.erase(pending.begin())) {
      const int value = *pending.begin();
      for (const int n : readers_->nodes[value]) {
        const Node& node = spmd_.nodes[n].node;
        if (node.origin.role != Role::kForward) continue;
        if (runs_in_a_library(spmd_.nodes[n])) {
          if (has_exp && node.op->is(kBilinear)) bytes = local_bytes(value);
        } else if (2 * element_count(shape_of(node.outputs[0])) > size) {
          has_exp |= node.body && std::ranges::any_of(node.body->terms, is_exp);
          pending.insert(node.outputs[0]);
        }
      }
    }
    if (bytes == 0) return;
    found_.push_back({.kind = "unrecognized_attention",
                      .node = matmul.origin.name,
                      .why = "it gives the scores of a softmax that was not recognised as "
                             "attention, so their memory is quadratic in the sequence",
                      .remedy = "Use scaled_dot_product_attention or ops.attention, and do not "
                                "return or reuse the attention weights.",
                      .extra_bytes = bytes});
  }

  const SpmdGraph& spmd_;
  std::vector<bool> is_fed_;  // For each value, whether it depends on an input.
  std::optional<SpmdReaders> readers_;
  std::set<int> masks_;
  std::vector<SlowNode> found_;
};

}  // namespace

std::vector<SlowNode> find_slow_nodes(const SpmdGraph& spmd) { return SlowNodeFinder(spmd).run(); }

}  // namespace shardwright::internal
