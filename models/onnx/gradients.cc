#include "models/onnx/gradients.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include <algorithm>

#include "models/onnx/operators.h"
#include "models/onnx/patterns.h"
#include "models/onnx/torch_calls.h"

namespace shardwright::internal::onnx {
namespace {

using shardwright::onnx::LoadOptions;

constexpr const char* kBlock =
    "nodes end a block under no_grad, autocast or reentrant checkpointing, which the file does not "
    "tell apart. Name those under no_grad in detached=[...] and the others in differentiable=[...]";
constexpr const char* kFunction =
    "nodes seem to end an autograd.Function, whose backward the file lacks. Name them in "
    "differentiable=[...] to train with the gradient of their operators, or in detached=[...] for "
    "none";
constexpr const char* kLostDetach =
    "nodes may read a detached tensor, but the exporter's optimizer has hidden which. Name them in "
    "detached=[...] to stop all of their gradient, or in differentiable=[...] to stop none";
constexpr const char* kWrite =
    "nodes seem to be part of a write through detach, which autograd did not see. Name them in "
    "detached=[...] to stop their gradient, or in differentiable=[...] to train with that of their "
    "operators";
constexpr const char* kByFrequency =
    "nodes are embeddings with scale_grad_by_freq, which is not supported. Name them in "
    "differentiable=[...] to train without it, or in detached=[...]";

bool is_view(const std::string& op) {
  static const Names kOps = {"alias",   "diagonal", "expand",    "permute",   "select", "slice",
                             "squeeze", "t",        "transpose", "unsqueeze", "view"};
  return kOps.contains(op);
}

// The exporter records `x.mul_(3)` and `x *= 3` as `mul`, so only the line tells them from `x * 3`.
bool may_write_first_argument(const TorchCall& call) {
  static const Names kWrites = {"copy", "fill", "index_put", "select_scatter", "slice_scatter"};
  static const std::map<std::string, std::string> kSigns = {
      {"add", "+="}, {"div", "/="}, {"mul", "*="}, {"pow", "**="}, {"sub", "-="}};
  return kWrites.contains(call.op) || absl::StrContains(call.line, call.op + "_(") ||
         (kSigns.contains(call.op) && absl::StrContains(call.line, kSigns.at(call.op)));
}

// Whether the call became one node, which takes its two tensors in the same order.
bool is_plain_binary(const TorchCall& call) {
  static const std::map<std::string, std::string> kOps = {{"add", "Add"},       {"div", "Div"},
                                                          {"matmul", "MatMul"}, {"mm", "MatMul"},
                                                          {"mul", "Mul"},       {"sub", "Sub"}};
  return call.nodes.size() == 1 && call.tensors.size() == 2 && call.nodes[0]->inputs.size() == 2 &&
         kOps.contains(call.op) && kOps.at(call.op) == call.nodes[0]->op;
}

class GradientRestorer {
 public:
  GradientRestorer(File& file, const LoadOptions& options)
      : file_(file),
        detached_(options.detached),
        differentiable_(options.differentiable),
        signature_(torch_signature(file)),
        calls_(torch_calls(file.graph)) {
    for (const TorchCall& call : calls_) {
      by_name_[call.name] = &call;
      for (const Operation* node : call.nodes) call_of_[node] = &call;
    }
    for (const Operation& node : file.graph.operations) {
      for (const std::string& input : node.inputs) readers_[input].push_back(&node);
      for (const std::string& output : node.outputs) makers_[output] = &node;
    }
    for (const auto& [name, stored] : file.graph.initializers) initializers_.insert(name);
  }

  std::vector<Suspect> run() {
    find_writes_through_detach();
    // A module that trained was not under no_grad as a whole.
    const bool has_blocks = !std::ranges::all_of(calls_, &TorchCall::is_in_block);
    for (const TorchCall& call : calls_) {
      if (call.may_be_in_function) problems_[&call] = kFunction;
      if (call.is_in_block && has_blocks) problems_[&call] = kBlock;
      restore_embedding(call);
      restore_detach(call);
    }
    restore_outputs();
    for (Operation& node : file_.graph.operations) {
      if (detached_.match(node.name)) node.is_detached = true;
      const bool is_settled = differentiable_.match(node.name) || node.is_detached;
      if (const char* problem = problem_of(&node)) add_suspect(node, problem, is_settled);
    }
    for (const Patterns* patterns : {&detached_, &differentiable_})
      patterns->require_all_used("node of the outermost graph");
    return std::move(suspects_);
  }

 private:
  const char* problem_of(const Operation* node) const {
    const auto call = call_of_.find(node);
    if (call == call_of_.end() || !problems_.contains(call->second)) return nullptr;
    return problems_.at(call->second);
  }

  const std::vector<const Operation*>& readers_of(const std::string& value) {
    return readers_[value];
  }

  // After `h.detach().mul_(3)`, the file computes h from the detached tensor. Autograd still passed
  // h's gradient on, so stopping it there would be wrong.
  void find_writes_through_detach() {
    // For each view of a detached tensor, the call at which its gradient would stop.
    std::map<std::string, const TorchCall*> stops;
    for (const TorchCall& call : calls_) {
      if (call.tensors.empty()) continue;
      const std::string& first = call.tensors[0];
      if (is_detach_name(first)) stops[first] = by_name_.contains(first) ? by_name_[first] : &call;
      if (!stops.contains(first)) continue;
      if (is_view(call.op)) stops[call.name] = stops[first];
      if (may_write_first_argument(call)) problems_[stops[first]] = kWrite;
    }
  }

  // The arguments are (table, ids, padding_idx, scale_grad_by_freq). A bag has its offsets in the
  // third place, and the file's nodes already skip its padding.
  void restore_embedding(const TorchCall& call) {
    if (call.op != "embedding" && !absl::StrContains(call.op, "embedding_bag")) return;
    if (call.arguments.size() > 3 && call.arguments[3] == "True") problems_[&call] = kByFrequency;
    int64_t row = -1;
    if (call.arguments.size() < 3 || !absl::SimpleAtoi(call.arguments[2], &row) || row < 0) return;
    for (Operation* node : call.nodes) {
      if (node->op == "Gather") node->padding_row = row;
    }
  }

  // `detach` is written as an Identity node. The exporter's optimizer removes that, but the calls
  // that took its result still name it.
  void restore_detach(const TorchCall& call) {
    if (problems_.contains(&call) && problems_.at(&call) == kWrite) return;
    if (call.op == "detach") {
      for (Operation* node : call.nodes) node->is_detached = true;
      return;
    }
    Names detached;
    Names others;
    for (const std::string& name : call.tensors)
      (is_detach_name(name) && !by_name_.contains(name) ? detached : others).insert(name);
    if (detached.empty()) {
      const auto is_removed = [&](const std::string& name) { return was_removed(name); };
      if (absl::StrContains(call.line, ".detach(") && std::ranges::any_of(others, is_removed))
        problems_.try_emplace(&call, kLostDetach);
    } else if (is_merged(call) || !stop_reads(call, detached, others)) {
      problems_.try_emplace(&call, kLostDetach);
    }
  }

  // Whether the optimizer removed the call of that name, as it does a `clone`.
  bool was_removed(const std::string& name) const {
    return !by_name_.contains(name) && !initializers_.contains(name) &&
           !signature_.inputs.contains(name) && !name.starts_with("getitem") &&
           !name.starts_with("scalar_tensor");
  }

  // The optimizer computes cos(h) and cos(h.detach()) once, and keeps the record of either. The
  // readers of the other still name a call that is gone.
  bool is_merged(const TorchCall& call) {
    for (const Operation* node : call.nodes) {
      for (const std::string& output : node->outputs) {
        for (const Operation* reader : readers_of(output)) {
          const auto found = call_of_.find(reader);
          if (found == call_of_.end()) return true;
          if (found->second != &call && !explains_reads(*found->second, call, output)) return true;
        }
      }
    }
    return false;
  }

  // Whether `reader` names `call` as often as its nodes read that value of it.
  bool explains_reads(const TorchCall& reader, const TorchCall& call,
                      const std::string& value) const {
    const auto named = std::ranges::count_if(reader.tensors, [&](const std::string& name) {
      return name == call.name || (name == value && name.starts_with("getitem"));
    });
    const auto is_removed = [&](const std::string& name) { return was_removed(name); };
    int64_t reads = 0;
    for (const Operation* node : reader.nodes) reads += std::ranges::count(node->inputs, value);
    return named >= reads || (named > 0 && std::ranges::none_of(reader.tensors, is_removed));
  }

  // The names by which a call may have taken a value. A mere number in the file has none.
  Names names_of(const std::string& value) const {
    Names names;
    if (initializers_.contains(value)) {
      for (const std::string& source : sources_of(file_, value)) {
        if (signature_.placeholders.contains(source))
          names.insert(signature_.placeholders.at(source));
      }
      if (names.empty()) return names;
    } else if (const auto maker = makers_.find(value); maker != makers_.end()) {
      if (call_of_.contains(maker->second)) names.insert(call_of_.at(maker->second)->name);
    } else if (signature_.renamed_inputs.contains(value)) {
      return {signature_.renamed_inputs.at(value)};
    }
    names.insert(value);
    return names;
  }

  // Stops the reads that none of the call's `others` accounts for, if there is one value for each
  // `detached` argument. Gives whether there is.
  bool stop_reads(const TorchCall& call, const Names& detached, const Names& others) {
    if (is_plain_binary(call)) {
      for (const size_t slot : {0, 1}) {
        if (detached.contains(call.tensors[slot])) call.nodes[0]->detached_inputs.insert(slot);
      }
      return true;
    }
    Names unread = others;
    std::erase_if(unread,
                  [](const std::string& name) { return name.starts_with("scalar_tensor"); });
    Names values;
    for (const Operation* node : call.nodes) {
      for (const std::string& input : node->inputs) {
        if (input.empty()) continue;
        const Names names = names_of(input);
        const auto is_other = [&](const std::string& name) { return others.contains(name); };
        if (!names.empty() && !names.contains(call.name) && std::ranges::none_of(names, is_other))
          values.insert(input);
        unread.erase(input);
        for (const std::string& name : names) unread.erase(name);
      }
    }
    if (!unread.empty() || values.size() != detached.size()) return false;
    for (Operation* node : call.nodes) {
      for (size_t slot = 0; slot < node->inputs.size(); ++slot) {
        if (values.contains(node->inputs[slot])) node->detached_inputs.insert(slot);
      }
    }
    return true;
  }

  void restore_outputs() {
    if (signature_.outputs.size() != file_.graph.outputs.size()) return;
    for (size_t k = 0; k < signature_.outputs.size(); ++k) {
      if (is_detach_name(signature_.outputs[k])) file_.detached_outputs.insert(k);
    }
  }

  // Only the nodes whose results leave a block or a function need an answer.
  void add_suspect(const Operation& node, const char* problem, bool is_settled) {
    Suspect suspect{.doubt = {problem, {}, '"' + node.name + '"'}};
    const TorchCall& call = *call_of_.at(&node);
    std::string location = call.location.empty() ? "" : " (" + call.location + ')';
    for (const std::string& output : node.outputs) {
      if (std::ranges::count(file_.graph.outputs, output) > 0) suspect.results.insert(output);
      for (const Operation* reader : readers_of(output)) {
        const auto found = call_of_.find(reader);
        const TorchCall* next = found == call_of_.end() ? nullptr : found->second;
        const bool spans_calls = problem == kBlock || problem == kFunction;
        if (next == &call || (spans_calls && problem_of(reader) == problem)) continue;
        suspect.results.insert(output);
        if (location.empty() && next != nullptr && !next->location.empty())
          location = " (read at " + next->location + ')';
      }
    }
    if (is_settled || suspect.results.empty()) return;
    suspect.doubt.shown += location;
    suspect.sources = problem == kFunction ? inputs_of_function(node) : suspect.results;
    suspects_.push_back(std::move(suspect));
  }

  // A function's own backward may pass a gradient where its operators do not, as for a comparison.
  Names inputs_of_function(const Operation& last) const {
    Names inputs;
    for (std::vector<const Operation*> left = {&last}; !left.empty();) {
      const Operation* node = left.back();
      left.pop_back();
      for (const std::string& input : node->inputs) {
        const auto maker = makers_.find(input);
        if (inputs.insert(input).second && maker != makers_.end() &&
            problem_of(maker->second) == kFunction)
          left.push_back(maker->second);
      }
    }
    return inputs;
  }

  File& file_;
  Patterns detached_;
  Patterns differentiable_;
  TorchSignature signature_;
  std::vector<TorchCall> calls_;
  std::map<std::string, const TorchCall*> by_name_;
  std::map<const Operation*, const TorchCall*> call_of_;
  std::map<std::string, std::vector<const Operation*>> readers_;
  std::map<std::string, const Operation*> makers_;
  Names initializers_;
  std::map<const TorchCall*, const char*> problems_;
  std::vector<Suspect> suspects_;
};

}  // namespace

std::vector<Suspect> restore_gradients(File& file, const LoadOptions& options) {
  return GradientRestorer(file, options).run();
}

std::vector<Doubt> standing_doubts(const std::vector<Suspect>& suspects, const Ir& ir,
                                   const std::map<std::string, Tensor>& values) {
  std::vector<bool> requires_grad(ir.values.size());
  for (const Node& node : ir.nodes) {
    const bool passes =
        node.op->name == "Parameter"
            ? attr<bool>(node.attrs, "trainable")
            : !node.op->is(kDetached) &&
                  std::ranges::any_of(node.inputs, [&](int v) -> bool { return requires_grad[v]; });
    for (const int value : node.outputs)
      requires_grad[value] = passes && is_float(ir.type(value).dtype);
  }
  const auto is_real = [&](const std::string& name) {
    return values.contains(name) && values.at(name) && is_float(values.at(name).dtype());
  };
  const auto trains = [&](const std::string& name) {
    return is_real(name) && requires_grad[TensorAccess::value(values.at(name))];
  };
  std::vector<Doubt> doubts;
  for (const auto& [doubt, results, sources] : suspects) {
    if (std::ranges::any_of(results, is_real) && std::ranges::any_of(sources, trains))
      doubts.push_back(doubt);
  }
  return doubts;
}

}  // namespace shardwright::internal::onnx
