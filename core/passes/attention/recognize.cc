#include "core/passes/attention/recognize.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/graph/marks.h"
#include "core/op/builders.h"
#include "core/passes/attention/calls.h"
#include "core/passes/attention/operands.h"
#include "core/passes/attention/spelled.h"
#include "core/passes/batch/batch_tracing.h"
#include "core/passes/simplify.h"

namespace shardwright::internal {
namespace masks {
namespace {

// The most nodes between two of the matmuls and the softmax.
constexpr size_t kLongestChain = 48;

// Whether the op is one of those that decompose into the attention op and views.
bool may_hold_attention(const Op& op) {
  return op.is(kMatrix) && op.is(kRandom) && op.decomposes();
}

int64_t dense_elements(const AttentionTensors& tensors) {
  int64_t count = 0;
  for (const AttentionInput input : {AttentionInput::kMask, AttentionInput::kBias})
    count += tensors[input] ? element_count(tensors[input].shape()) : 0;
  return count;
}

class Recognizer {
 public:
  Recognizer(const std::shared_ptr<Ir>& ir, const std::vector<int>& roots,
             const StoredArrays& arrays, BlindRows blind_rows)
      : ir_(*ir),
        arrays_(arrays),
        graph_(ir, arrays),
        tracers_(graph_),
        roots_(roots),
        blind_rows_(blind_rows) {}

  std::optional<Recognized> run() {
    for (int n = 0; n < graph_.old_nodes(); ++n) {
      const Op& op = *ir_.nodes[n].op;
      if (op.is(Arithmetic::kSoftmax)) rewrite_spelled(n);
      if (op.is(kFusedAttention) || may_hold_attention(op)) rewrite_fused(n);
    }
    const std::vector<int> order = graph_.is_changed() ? graph_.order(roots_) : std::vector<int>();
    if (order.empty() || empties_a_stage(order)) {
      graph_.undo();
      return std::nullopt;
    }
    Recognized result;
    for (const int n : order) {
      const bool is_new = n >= graph_.old_nodes();
      result.is_new.push_back(is_new);
      result.old_nodes.push_back(!is_new ? n : replaced_.contains(n) ? replaced_.at(n) : -1);
    }
    result.graph = graph_.finish(order);
    return result;
  }

 private:
  bool empties_a_stage(const std::vector<int>& order) const {
    std::set<int> stages;
    for (int n = 0; n < graph_.old_nodes(); ++n) {
      if (ir_.nodes[n].marks) stages.insert(ir_.nodes[n].marks->stage);
    }
    for (const int n : order) {
      if (ir_.nodes[n].marks) stages.erase(ir_.nodes[n].marks->stage);
    }
    return !stages.empty() && *stages.rbegin() >= 0;
  }

  // The nodes from `first` up to the one matmul or softmax into which all that it gives flows. That
  // one is last. The list is empty if there is no such node.
  std::vector<int> chain_from(int first) {
    if (readers_.empty()) readers_ = readers(ir_);
    std::set<int> chain = {first};
    std::set<int> ends;
    for (auto n = chain.begin(); n != chain.end() && chain.size() < kLongestChain; ++n) {
      for (const int output : ir_.nodes[*n].outputs) {
        if (std::ranges::count(roots_, output) > 0) return {};
        for (const int reader : readers_[output]) {
          const Op& op = *ir_.nodes[reader].op;
          if (reader >= graph_.old_nodes()) continue;
          (op.is(kMatrix) || op.is(Arithmetic::kSoftmax) ? ends : chain).insert(reader);
        }
      }
    }
    if (ends.size() != 1 || chain.size() >= kLongestChain) return {};
    std::vector<int> nodes(chain.begin(), chain.end());
    nodes.push_back(*ends.begin());
    return nodes;
  }

  // Whether a node has a mark that its replacement, on `stage`, would not obey.
  bool resists(int n, int stage) const {
    const Node& node = ir_.nodes[n];
    return is_pinned(node) ||
           (node.marks && (!node.marks->in_strategy.empty() ||
                           (node.marks->stage >= 0 && node.marks->stage != stage)));
  }

  // Whether a value may belong to one turn of a loop over the samples. The planner joins the turns,
  // which it can do for the Dropout op, but not for attention with dropout.
  bool may_be_of_one_sample(int value) {
    if (!batch_) batch_ = trace_batch(ir_, arrays_);
    return batch_->pooled[value];
  }

  // Makes the node `last` the origin of new nodes, and gives a request with its marks.
  CallRequest begin(int last) {
    const Node& node = ir_.nodes[last];
    ir_.origin = node.origin;
    return {.corrects_blind_rows = blind_rows_ != BlindRows::kLeftOut,
            .adds_in_float64 = blind_rows_ == BlindRows::kExactInFloat64,
            .stage = graph_.stage_of(node.outputs[0]),
            .strategy = node.marks ? node.marks->attention_strategy : Strategy()};
  }

  void rewrite_spelled(int softmax) {
    const std::vector<int> weights = chain_from(softmax);
    if (weights.empty()) return;
    const int mix = weights.back();
    const int result = ir_.nodes[mix].outputs[0];
    const std::optional<Spelled> spelled = match_spelled(softmax, mix, tracers_);
    if (!spelled || ir_.values[spelled->product].node >= graph_.old_nodes()) return;
    const std::vector<int> scores = chain_from(ir_.values[spelled->product].node);
    const auto stays = [&](int n) { return resists(n, graph_.stage_of(result)); };
    if (scores.empty() || std::ranges::any_of(scores, stays) || std::ranges::any_of(weights, stays))
      return;
    if (spelled->dropout >= 0 && may_be_of_one_sample(result)) return;

    CallRequest request = begin(mix);
    ir_.origin->user_op = &builtin_op("FlashAttention");
    ir_.origin->op = "Attention";
    if (spelled->dropout >= 0) {
      const Node& dropout = ir_.nodes[spelled->dropout];
      ir_.origin->key = dropout.origin.key;
      request.dropout_p =
          attr<bool>(dropout.attrs, "training") ? attr<double>(dropout.attrs, "p") : 0;
    }
    const Operands operands =
        operands_of(spelled->operands, spelled->extents, spelled->value_size, graph_);
    request.tensors = operands.tensors;
    request.scores = spelled->scores;
    request.scores.scale *= operands.scale;
    request.blind_rows_are_nan = !spelled->zeroes_nan;
    const std::optional<Calls> calls = add_calls(request, tracers_.of(spelled->extents));
    if (!calls) return;
    const Tensor y = reshaped(in_spelled_order(calls->y, *spelled), graph_.shape(result));
    graph_.replace(result, TensorAccess::value(converted(y, graph_.dtype(result))));
    replaced_[calls->main] = mix;
  }

  // The attention op that a node is or holds, or -1.
  int call_within(int n) {
    if (ir_.nodes[n].op->is(kFusedAttention)) return n;
    int value = graph_.parts_of(n).outputs[0];
    while (value >= graph_.parts_of(n).first) {
      const Node& part = graph_.producer(value);
      if (part.op->is(kFusedAttention)) return ir_.values[value].node;
      if (part.inputs.size() != 1) break;
      value = part.inputs[0];
    }
    return -1;
  }

  // The scores of the attention op, in terms of what its masks were made from.
  static std::optional<Scores> scores_of(const AttentionTensors& x, const AttentionSpec& spec,
                                         Tracer& tracer) {
    using enum AttentionInput;
    Formulas& formulas = tracer.formulas();
    const auto traced = [&](const Tensor& tensor, const std::vector<std::vector<Loop>>& dims) {
      const Shape shape = tensor.shape();
      std::vector<Affine> subscripts(shape.size());
      for (size_t d = 0; d < shape.size(); ++d) {
        if (shape[d] > 1) subscripts[d] = Affine::counter(dims[d], tracer.extents());
      }
      return tracer.trace({TensorAccess::value(tensor), place_of(subscripts, shape)});
    };
    const std::vector<std::vector<Loop>> whole = {{kBatch}, {kHead, kGroup}, {kQuery}, {kKey}};
    ScoresBuilder builder(formulas, x.q.dtype());
    if (x[kBias]) builder.add(traced(x[kBias], whole));
    int seen = band_condition(spec, formulas);
    if (x[kKeyMask]) seen = formulas.both(seen, traced(x[kKeyMask], {{kBatch}, {kKey}}));
    if (x[kMask]) seen = formulas.both(seen, traced(x[kMask], whole));
    builder.keep_where(seen,
                       formulas.number(-std::numeric_limits<double>::infinity(), x.q.dtype()));
    return builder.finish();
  }

  void rewrite_fused(int n) {
    using enum AttentionInput;
    const int result = ir_.nodes[n].outputs[0];
    const int number = resists(n, graph_.stage_of(result)) ? -1 : call_within(n);
    if (number < 0) return;
    const Node call = ir_.nodes[number];
    const AttentionSpec spec = AttentionSpec::from(call.attrs);
    const auto old = AttentionTensors::from(tensors_of(graph_.ir(), call.inputs), spec);
    const Shape q = old.q.shape();
    const Shape v = old.v.shape();
    if (old[kStarts] || old[kQueryDocuments] || old[kSinks] || element_count(q) == 0 ||
        element_count(v) == 0)
      return;

    Extents extents = {q[0], v[2], q[2] / v[2], q[1], v[1], v[3]};
    const auto view = [&](size_t slot, const std::vector<Loop>& loops) {
      return Strided{call.inputs[slot], Affine::counter(loops, extents)};
    };
    std::vector<Loop> of_keys = {kBatch, kKey, kHead, kFeature};
    if (extents[kGroup] == 1) {
      extents[kGroup] = inner_extent_behind(view(2, of_keys), kHead, extents, graph_);
      extents[kHead] /= extents[kGroup];
      of_keys.insert(of_keys.end() - 1, kGroup);
    }
    if (dense_elements(old) == 0 && extents[kHead] == v[2]) return;
    const Strided values = view(2, of_keys);
    extents[kFeature] = q[3];

    CallRequest request = begin(n);
    Tracer& tracer = tracers_.of(extents);
    const std::optional<Scores> scores = scores_of(old, spec, tracer);
    if (!scores) return;
    const Operands operands =
        operands_of({view(0, {kBatch, kQuery, kHead, kGroup, kFeature}), view(1, of_keys), values},
                    extents, v[3], graph_);
    request.tensors = operands.tensors;
    for (const AttentionInput input : {kDropoutRows, kDropoutSeed})
      request.tensors[input] = old[input];
    request.dropout_p = spec.dropout_p;
    request.scores = *scores;
    request.scores.scale = spec.scale * operands.scale;
    request.scores.softcap = spec.softcap;
    request.trusts_biases = true;
    const std::optional<Calls> calls = add_calls(request, tracer);
    if (!calls || !is_better(ir_.nodes[calls->main], old, spec)) return;
    graph_.replace(call.outputs[0], TensorAccess::value(calls->y));
    if (number != n) graph_.replace(result, graph_.parts_of(n).outputs[0]);
    replaced_[calls->main] = n;
  }

  bool is_better(const Node& call, const AttentionTensors& old, const AttentionSpec& old_spec) {
    const AttentionSpec spec = AttentionSpec::from(call.attrs);
    const auto now = AttentionTensors::from(tensors_of(graph_.ir(), call.inputs), spec);
    const int64_t queries = old.q.shape()[1];
    const int64_t keys = old.k.shape()[1];
    return now.k.shape()[2] < old.k.shape()[2] || dense_elements(now) < dense_elements(old) ||
           spec.band_share(queries, keys) < old_spec.band_share(queries, keys);
  }

  Ir& ir_;
  const StoredArrays& arrays_;
  WorkGraph graph_;
  Tracers tracers_;
  const std::vector<int>& roots_;
  BlindRows blind_rows_;
  std::vector<std::vector<int>> readers_;
  std::optional<BatchTrace> batch_;
  std::map<int, int> replaced_;  // For each new attention, the last node of the old one.
};

}  // namespace
}  // namespace masks

std::optional<Recognized> recognize_attention(const std::shared_ptr<Ir>& ir,
                                              const std::vector<int>& roots,
                                              const masks::StoredArrays& arrays,
                                              BlindRows blind_rows) {
  return masks::Recognizer(ir, roots, arrays, blind_rows).run();
}

EstimatedGraph graph_for_estimates(const Ir& graph, const std::vector<int>& outputs,
                                   bool training) {
  const Simplified simplified = simplify(graph, outputs, training);
  const size_t count = simplified.graph.ir->nodes.size();
  EstimatedGraph result{simplified.graph.ir, simplified.outputs, std::vector<int>(count, -1),
                        std::vector<bool>(count)};
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const int value = simplified.graph.map[graph.nodes[n].outputs[0]];
    if (value >= 0 && !simplified.folded[n]) result.user_nodes[result.ir->values[value].node] = n;
  }
  std::vector<int> roots = simplified.outputs;
  for (const Write& write : simplified.writes) roots.push_back(write.value);
  std::optional<Recognized> found =
      recognize_attention(result.ir, roots, graph.arrays, BlindRows::kLeftOut);
  if (!found) return result;
  for (int& output : result.outputs) output = found->graph.map[output];
  for (int& node : found->old_nodes) node = node < 0 ? -1 : result.user_nodes[node];
  return {found->graph.ir, result.outputs, found->old_nodes, found->is_new};
}

}  // namespace shardwright::internal
