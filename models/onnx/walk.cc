#include "models/onnx/walk.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/onnx/sequences.h"
#include "models/onnx/torch_indexing.h"

namespace shardwright::internal::onnx {
namespace {

constexpr int kDeepest = 64;
constexpr int64_t kMostNodes = 1 << 19;

std::vector<const Subgraph*> subgraphs_of(const Operation& operation) {
  std::vector<const Subgraph*> found;
  for (const auto& [name, value] : operation.attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<const Subgraph>>(&value))
      found.push_back(graph->get());
  }
  return found;
}

// Its inputs, and what its graphs take from around them.
std::set<std::string> names_read(const Operation& operation) {
  std::set<std::string> all(operation.inputs.begin(), operation.inputs.end());
  for (const Subgraph* graph : subgraphs_of(operation)) {
    std::set<std::string> inner(graph->outputs.begin(), graph->outputs.end());
    for (const Operation& part : graph->operations) inner.merge(names_read(part));
    for (const Declared& input : graph->inputs) inner.erase(input.name);
    for (const auto& [name, value] : graph->initializers) inner.erase(name);
    for (const Operation& part : graph->operations) {
      for (const std::string& output : part.outputs) inner.erase(output);
    }
    all.merge(inner);
  }
  return all;
}

// Each after those that it reads, and otherwise as the file has them.
std::vector<const Operation*> in_order(const Subgraph& graph) {
  std::map<std::string, const Operation*> makers;
  for (const Operation& operation : graph.operations) {
    for (const std::string& output : operation.outputs)
      require(output.empty() || makers.emplace(output, &operation).second,
              fmt::format("two nodes give \"{}\"", output));
  }
  std::vector<const Operation*> order;
  std::map<const Operation*, bool> is_done;  // False while it is on the path.
  std::vector<std::pair<const Operation*, std::set<std::string>>> path;
  const auto enter = [&](const Operation* operation) {
    const auto [state, is_new] = is_done.try_emplace(operation, false);
    if (is_new) path.emplace_back(operation, names_read(*operation));
    if (is_new || state->second) return;
    std::string cycle = '"' + operation->name + '"';
    for (auto step = path.rbegin(); step->first != operation; ++step)
      cycle += " -> \"" + step->first->name + '"';
    throw ValueError(fmt::format("its nodes form a cycle: {} -> \"{}\"", cycle, operation->name));
  };
  for (const Operation& operation : graph.operations) {
    for (enter(&operation); !path.empty();) {
      auto& [last, unseen] = path.back();
      if (unseen.empty()) {
        is_done[order.emplace_back(last)] = true;
        path.pop_back();
      } else if (const auto maker = makers.find(unseen.extract(unseen.begin()).value());
                 maker != makers.end()) {
        enter(maker->second);
      }
    }
  }
  return order;
}

class Survey {
 public:
  explicit Survey(const File& file) : file_(file) {
    for (left_ = {{&file.graph, file.opset}}; !left_.empty();) {
      const auto [graph, opset] = left_.back();
      left_.pop_back();
      for (const Operation& operation : graph->operations) visit(operation, opset);
    }
  }

  std::map<std::string, std::vector<std::string>> nodes_by_problem;

 private:
  void visit(const Operation& operation, int64_t opset) {
    for (const Subgraph* graph : subgraphs_of(operation)) left_.emplace_back(graph, opset);
    if (makes_sequence(operation.op) || reads_sequence(operation.op)) return;
    if (const auto function = file_.functions.find(operation.op);
        function != file_.functions.end()) {
      if (called_.insert(operation.op).second)
        left_.emplace_back(&function->second.body, function->second.opset);
    } else if (const std::string why = why_unsupported(operation.op, opset); !why.empty()) {
      nodes_by_problem[operation.op + " " + why].push_back('"' + operation.name + '"');
    }
  }

  const File& file_;
  std::vector<std::pair<const Subgraph*, int64_t>> left_;
  std::set<std::string> called_;
};

struct Frame {
  const Subgraph& graph;
  int64_t opset;
  const Frame* outer = nullptr;  // Whose values it sees.
  Attributes arguments = {};     // Of the function that it is in.
  std::string prefix = {};       // Of its nodes' names.
  int depth = 0;
  std::map<std::string, Tensor> values = {};
  std::map<std::string, Tensors> sequences = {};
};

class Walker {
 public:
  Walker(const File& file, const Graph& graph, Constants& constants, Location at)
      : file_(file), graph_(graph), constants_(constants), at_(at) {}

  Tensors run(Frame& frame) {
    require(frame.depth <= kDeepest,
            fmt::format("its graphs and functions nest past the limit of {}", kDeepest));
    count_node();
    auto [order, is_new] = orders_.try_emplace(&frame.graph);
    if (is_new) order->second = in_order(frame.graph);
    if (is_new && file_.is_from_pytorch) indexing_.merge(find_torch_indexing(frame.graph));
    for (const Operation* operation : order->second) add(*operation, frame);
    Tensors outputs;
    for (const std::string& name : frame.graph.outputs) outputs.push_back(value(name, frame));
    return outputs;
  }

  Tensor detached(const Tensor& x) const { return x && is_float(x.dtype()) ? x.detach(at_) : x; }

 private:
  void count_node() {
    if (++visited_ > kMostNodes || GraphAccess::ir(graph_)->nodes.size() > kMostNodes)
      throw ValueError(
          fmt::format("with its loops and functions written out, it is past the limit of {} nodes",
                      kMostNodes));
  }

  Tensor value(const std::string& name, const Frame& innermost) const {
    if (name.empty()) return {};
    for (const Frame* frame = &innermost; frame != nullptr; frame = frame->outer) {
      if (const auto found = frame->values.find(name); found != frame->values.end())
        return found->second;
      if (frame->sequences.contains(name)) {
        throw ValueError(fmt::format(
            "the sequence \"{}\" can be read only by SequenceAt and ConcatFromSequence", name));
      }
      for (const auto& [stored_name, stored] : frame->graph.initializers) {
        if (stored_name != name) continue;
        require(stored.array != nullptr,
                fmt::format("the initialiser \"{}\": {}", name, stored.problem));
        return constant_of(graph_, *stored.array);
      }
    }
    throw ValueError(
        fmt::format("\"{}\" is read, but no node, input or initialiser gives it", name));
  }

  // An input that is left out is empty.
  Tensors call(Frame frame, const Tensors& inputs) {
    const std::vector<Declared>& declared = frame.graph.inputs;
    require(inputs.size() <= declared.size(),
            fmt::format("\"{}\" is given {} inputs, but takes {}", frame.prefix, inputs.size(),
                        declared.size()));
    for (size_t i = 0; i < declared.size(); ++i)
      frame.values[declared[i].name] = i < inputs.size() ? inputs[i] : Tensor();
    return run(frame);
  }

  static Operation resolved(Operation operation, const Frame& frame) {
    operation.name.insert(0, frame.prefix);
    std::erase_if(operation.attributes, [&](const auto& entry) {
      const auto* reference = std::get_if<Reference>(&entry.second);
      return reference != nullptr && !frame.arguments.contains(reference->name);
    });
    for (auto& [name, value] : operation.attributes) {
      if (const auto* reference = std::get_if<Reference>(&value))
        value = Attribute(frame.arguments.at(reference->name));
    }
    return operation;
  }

  Tensors index(const Operation& gather, const TorchIndexing& indexing, const Tensors& flat,
                const Frame& frame) {
    constexpr int64_t kOpsetWithGatherNd = 13;
    Tensors indices;
    for (const std::string& name : indexing.indices) indices.push_back(value(name, frame));
    return expand(graph_, {.op = "GatherND", .name = gather.name, .outputs = gather.outputs},
                  kOpsetWithGatherNd,
                  inputs_of_gather_nd(value(indexing.table, frame), std::move(indices), flat),
                  constants_, {}, at_);
  }

  static const Tensors& sequence(const std::string& name, const Frame& innermost) {
    for (const Frame* frame = &innermost; frame != nullptr; frame = frame->outer) {
      if (const auto found = frame->sequences.find(name); found != frame->sequences.end())
        return found->second;
    }
    throw ValueError(fmt::format(
        "\"{}\" is read as a sequence, but no SplitToSequence or SequenceConstruct gives it",
        name));
  }

  void add_sequence_operator(const Operation& operation, Frame& frame) {
    const bool reads = reads_sequence(operation.op);
    Tensors elements;
    Tensors inputs(operation.inputs.size());
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (reads && slot == 0) {
        elements = sequence(operation.inputs[0], frame);
      } else {
        inputs[slot] = value(operation.inputs[slot], frame);
        if (operation.detached_inputs.contains(slot)) inputs[slot] = detached(inputs[slot]);
      }
    }
    Tensors made = expand_sequence_operator(graph_, operation, elements, inputs, constants_, at_);
    for (Tensor& x : made) x = operation.is_detached ? detached(x) : x;
    if (reads) {
      frame.values[operation.outputs[0]] = made[0];
    } else {
      frame.sequences[operation.outputs[0]] = std::move(made);
    }
  }

  void add(const Operation& given, Frame& frame) {
    count_node();
    const Operation operation = resolved(given, frame);
    if (makes_sequence(operation.op) || reads_sequence(operation.op)) {
      add_sequence_operator(operation, frame);
      return;
    }
    Tensors inputs;
    for (const std::string& name : operation.inputs) inputs.push_back(value(name, frame));
    for (const size_t slot : operation.detached_inputs) inputs[slot] = detached(inputs[slot]);
    Tensors outputs;
    if (const auto found = file_.functions.find(operation.op); found != file_.functions.end()) {
      const Function& function = found->second;
      Attributes arguments = operation.attributes;
      arguments.insert(function.defaults.begin(), function.defaults.end());
      outputs = call({function.body, function.opset, nullptr, arguments, operation.name + ".",
                      frame.depth + 1},
                     inputs);
      require(outputs.size() >= operation.outputs.size(),
              fmt::format("\"{}\" has more outputs than its function", operation.name));
    } else if (const auto indexing = indexing_.find(&given); indexing != indexing_.end()) {
      outputs = index(operation, indexing->second, inputs, frame);
    } else {
      int turn = 0;
      const auto run_subgraph = [&](const Subgraph& graph, const Tensors& values) {
        return call({graph, frame.opset, &frame, frame.arguments,
                     fmt::format("{}.{}.", operation.name, turn++), frame.depth + 1},
                    values);
      };
      outputs = expand(graph_, operation, frame.opset, inputs, constants_, run_subgraph, at_);
    }
    for (size_t k = 0; k < operation.outputs.size(); ++k)
      frame.values[operation.outputs[k]] =
          operation.is_detached ? detached(outputs[k]) : outputs[k];
  }

  const File& file_;
  const Graph& graph_;
  Constants& constants_;
  Location at_;
  std::map<const Subgraph*, std::vector<const Operation*>> orders_;
  std::map<const Operation*, TorchIndexing> indexing_;
  int64_t visited_ = 0;
};

}  // namespace

void check_operators(const File& file) {
  constexpr size_t kMostShown = 20;
  require(file.opset <= shardwright::onnx::latest_opset(),
          fmt::format("it is of opset {}, and the latest that is supported is {}", file.opset,
                      shardwright::onnx::latest_opset()));
  std::string lines;
  for (const auto& [problem, nodes] : Survey(file).nodes_by_problem) {
    lines +=
        fmt::format("\n  {}: {}", problem,
                    fmt::join(std::span(nodes).first(std::min(nodes.size(), kMostShown)), ", "));
    if (nodes.size() > kMostShown) lines += fmt::format(" and {} more", nodes.size() - kMostShown);
  }
  require(lines.empty(), "it has unsupported operators, in these nodes:" + lines);
}

Tensors expand_file(const File& file, const Graph& graph, std::map<std::string, Tensor>& values,
                    Constants& constants, Location at) {
  Frame frame{.graph = file.graph, .opset = file.opset, .values = std::move(values)};
  Walker walker(file, graph, constants, at);
  Tensors outputs = walker.run(frame);
  for (const size_t k : file.detached_outputs) outputs[k] = walker.detached(outputs[k]);
  values = std::move(frame.values);
  return outputs;
}

}  // namespace shardwright::internal::onnx
