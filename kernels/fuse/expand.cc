// Instruction selection, the first step of fusion. A node that only views its input becomes
// strides. Any other becomes a library call if one applies, else a generated call or its parts.
#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/op/op.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/memory_order.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"

namespace shardwright::internal::fuse {
namespace {

bool is_empty(const View& view) { return element_count(view.shape) == 0; }

// Where the elements of a node's output already lie, if all it does is to load them.
std::optional<View> as_view(const Call& node) {
  const Compute& body = node.body;
  const Term& value = body.terms[body.stores[0].value];
  if (value.code != Code::kLoad) return std::nullopt;
  std::optional<View> source = Accesses(node).load(value);
  if (!source) return std::nullopt;
  const Shape strides = std::exchange(source->strides, {});
  source->shape = node.outputs[0].shape;
  for (size_t dim = 0; dim < source->shape.size(); ++dim) {
    const int index = plain_index(body, body.stores[0].at[dim]);
    if (index < 0 && source->shape[dim] != 1) return std::nullopt;
    source->strides.push_back(index < 0 ? 1 : strides[index]);
  }
  return source;
}

class GraphExpander {
 public:
  GraphExpander(Ir graph, const std::vector<int>& outputs, const Target& target)
      : graph_(std::make_shared<Ir>(std::move(graph))),
        outputs_(outputs.begin(), outputs.end()),
        live_out_(outputs),
        emitter_(graph_, target) {}

  Steps run() {
    const size_t count = graph_->nodes.size();
    for (size_t number = 0; number < count; ++number) {
      const Node node = std::move(graph_->nodes[number]);  // A composition adds nodes.
      emitter_.begin(node.origin);
      expand_node(node);
      for (int value : node.outputs) {
        if (outputs_.contains(value)) settle(value);
      }
    }
    Steps steps = emitter_.finish();
    for (int buffer : live_out_) steps.live_out[buffer] = true;
    for (Step& step : steps.list) {
      rename(step.call.inputs);
      rename(step.call.outputs);
    }
    return steps;
  }

 private:
  View own_view(int value) const {
    return view_in_order(value, graph_->type(value), graph_->values[value].order);
  }

  View view_of(int value) const {
    const auto found = views_.find(value);
    return found == views_.end() ? own_view(value) : found->second;
  }

  Call call_of(const Node& node, CallKind kind) const {
    Call call{.kind = kind};
    for (int value : node.inputs) call.inputs.push_back(view_of(value));
    for (int value : node.outputs) call.outputs.push_back(own_view(value));
    return call;
  }

  void expand_node(const Node& node) {
    const auto empty = [&](int value) { return element_count(graph_->type(value).shape) == 0; };
    if (is_input(node)) {
      inputs_.insert(node.outputs[0]);
    } else if (node.op->is(kTransfers)) {
      Call call = call_of(node, CallKind::kTransfer);
      call.attrs = node.attrs;
      send_in_memory_order(call);
      emitter_.emit_with_dense_inputs(std::move(call));
    } else if (std::all_of(node.outputs.begin(), node.outputs.end(), empty)) {
      return;
    } else if (node.body) {
      expand_body(node);
    } else if (node.op->is(Movement::kReshape)) {
      expand_reshape(node);
    } else if (!expand_library_call(node)) {
      expand_composition(node);
    }
  }

  // A transfer whose result is not row-major moves whole shards. So its input must lie in the same
  // order, and it can treat both as if they were row-major.
  void send_in_memory_order(Call& call) {
    if (call.outputs.size() != 1) return;
    const std::vector<int> order = graph_->values[call.outputs[0].buffer].order;
    if (order.empty() || is_empty(call.outputs[0])) return;
    call.inputs[0] = dense_in_order(call.inputs[0], call.inputs[0].dtype, order, emitter_);
    call.inputs[0].strides = call.outputs[0].strides = dense_strides(call.outputs[0].shape);
  }

  void note_fallback(const LibraryCallEntry& entry, const Call& call, const std::string& refusal) {
    SlowNode slow{.kind = "library_fallback",
                  .why = "it falls back to its pure expansion",
                  .remedy = "Give it the types and sizes that the library takes."};
    if (entry.slow_path != nullptr) slow = entry.slow_path(call);
    slow.why += ", because " + refusal;
    emitter_.note_slow(std::move(slow));
  }

  // False if the op names no library call, or the node must take its pure expansion.
  bool expand_library_call(const Node& node) {
    const LibraryCallEntry* entry = entry_of(*node.op);
    if (entry == nullptr) return false;
    Call call = call_of(node, entry->kind);
    call.attrs = node.attrs;
    if (entry->empty_input != EmptyInput::kIsPassedOn &&
        std::ranges::any_of(call.inputs, is_empty)) {
      if (entry->empty_input == EmptyInput::kPureExpansion) return false;
      for (const View& output : call.outputs) emitter_.fill_with_zeros(output);
      return true;
    }
    const Target& target = emitter_.target();
    if (node.origin.pure && node.op->composite_fn) return false;
    const bool is_off = entry->is_enabled != nullptr && !entry->is_enabled(target);
    const std::string refusal =
        is_off ? "" : entry->listing.why_not(graph_->types(node.inputs), node.attrs, target);
    if (!refusal.empty()) note_fallback(*entry, call, refusal);
    const bool falls_back = is_off || !refusal.empty();
    const auto fit = falls_back ? entry->fit_fallback : entry->fit;
    if (falls_back && fit == nullptr) return false;
    const std::vector<View> results = fit != nullptr
                                          ? fit(std::move(call), emitter_)
                                          : emitter_.emit_with_dense_inputs(std::move(call));
    for (size_t k = 0; k < results.size(); ++k) views_[node.outputs[k]] = results[k];
    return true;
  }

  void expand_reshape(const Node& node) {
    const View from = view_of(node.inputs[0]);
    const Shape shape = graph_->type(node.outputs[0]).shape;
    const std::optional<View> strided = reshaped(from, shape);
    views_[node.outputs[0]] = strided ? *strided : emitter_.dense(from, from.dtype, shape);
  }

  void expand_body(const Node& node) {
    Call call = call_of(node, CallKind::kGenerated);
    call.body = *node.body;
    // Only the nodes of a composition still have positions, and their tensors are whole.
    for (Term& term : call.body.terms) {
      if (term.code == Code::kPosition) term.code = Code::kIndex;
    }
    const std::vector<int>& overwritten = node.op->overwritten;
    for (size_t k = 0; k < overwritten.size(); ++k) {
      call.outputs[k] = call.inputs[overwritten[k]];
      live_out_.push_back(call.outputs[k].buffer);
    }
    if (overwritten.empty() && call.outputs.size() == 1 &&
        std::none_of(call.inputs.begin(), call.inputs.end(), is_empty)) {
      if (const std::optional<View> view = as_view(call)) {
        views_[node.outputs[0]] = *view;
        return;
      }
      for (const LibraryCallEntry& entry : library_calls()) {
        if (entry.match_body != nullptr && entry.match_body(node, call, emitter_)) return;
      }
    }
    emitter_.emit(std::move(call));
  }

  void expand_composition(const Node& node) {
    if (!node.op->composite_fn) {
      throw Error(fmt::format("{}: {} has no expansion", describe(node.origin), node.op->name));
    }
    Tensors inputs;
    for (int value : node.inputs) inputs.push_back(TensorAccess::make(graph_, value));
    const size_t first = graph_->nodes.size();
    graph_->origin = node.origin;
    graph_->origin->pure = false;  // The parts are other libraries' nodes.
    const Tensors results = node.op->composite_fn(inputs, node.attrs);
    const std::vector<Node> parts(graph_->nodes.begin() + static_cast<int64_t>(first),
                                  graph_->nodes.end());
    for (const Node& part : parts) expand_node(part);
    for (size_t k = 0; k < node.outputs.size(); ++k) {
      const View result = view_of(TensorAccess::value(results[k]));
      const DType dtype = graph_->type(node.outputs[k]).dtype;
      if (is_empty(result)) continue;
      views_[node.outputs[k]] = result.dtype == dtype ? result : emitter_.dense_copy(result, dtype);
    }
  }

  // Makes an output that is a view lie in its own buffer. If it is all of another step's result,
  // that step can write it there.
  void settle(int value) {
    const View view = view_of(value);
    if (view.buffer == value) return;
    const bool whole = lies_in_order(view, graph_->values[value].order) &&
                       graph_->type(view.buffer).bytes() == graph_->type(value).bytes();
    const bool movable = !inputs_.contains(view.buffer) && !outputs_.contains(view.buffer);
    if (whole && movable && renamed_.emplace(view.buffer, value).second) return;
    emitter_.copy(view, own_view(value));
  }

  void rename(std::vector<View>& views) const {
    for (View& view : views) {
      const auto found = renamed_.find(view.buffer);
      if (found != renamed_.end()) view.buffer = found->second;
    }
  }

  std::shared_ptr<Ir> graph_;
  std::unordered_set<int> inputs_;
  std::unordered_set<int> outputs_;
  std::vector<int> live_out_;
  std::unordered_map<int, View> views_;  // Of the values that lie in another's buffer.
  std::unordered_map<int, int> renamed_;
  Emitter emitter_;
};

}  // namespace

Steps expand(Ir graph, const std::vector<int>& outputs, const Target& target) {
  return GraphExpander(std::move(graph), outputs, target).run();
}

}  // namespace shardwright::internal::fuse
