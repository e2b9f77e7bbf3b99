#include "core/graph/graph_proto.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <set>

#include "core/base/location.h"
#include "core/base/promotion.h"
#include "core/graph/marks.h"
#include "core/io/types_proto.h"
#include "core/op/op.h"
#include "core/op/settings.h"

namespace shardwright::internal {
namespace {

using Stored = proto::Graph;

template <typename List>
const auto& item(const List& list, size_t number, std::string_view what) {
  if (number >= static_cast<size_t>(list.size())) {
    throw ValueError(fmt::format("it refers to {} {}, which it lacks", what, number));
  }
  return list[static_cast<int>(number)];
}

// The two marks that primitives and layers share.
template <typename From, typename To>
void store_placement(const From& marks, To& to) {
  if (marks.stage >= 0) to.set_stage(marks.stage);
  if (marks.recompute) to.set_recompute(*marks.recompute);
}

template <typename To, typename From>
std::shared_ptr<To> load_placement(const From& stored) {
  auto marks = std::make_shared<To>();
  if (stored.has_stage())
    marks->stage = static_cast<int>(std::min<uint32_t>(stored.stage(), INT_MAX));
  if (stored.has_recompute()) marks->recompute = stored.recompute();
  return marks;
}

void store_marks(const Marks& marks, Stored::Marks& to) {
  store_placement(marks, to);
  store_strategy(marks.in_strategy, to.mutable_in_strategy());
  store_strategy(marks.out_strategy, to.mutable_out_strategy());
  to.set_instance_name(marks.instance_name);
  for (const auto& [name, value] : marks.attrs) {
    Stored::Marks::Change& change = *to.add_attrs();
    change.set_name(name);
    if (value) store_attrs({{"", *value}}, change.mutable_value());
  }
  for (const std::string& name : marks.input_names) to.add_input_names(name);
  for (const std::string& name : marks.output_names) to.add_output_names(name);
}

std::shared_ptr<Marks> load_marks(const Stored::Marks& stored) {
  std::shared_ptr<Marks> marks = load_placement<Marks>(stored);
  marks->in_strategy = load_strategy(stored.in_strategy());
  marks->out_strategy = load_strategy(stored.out_strategy());
  marks->instance_name = stored.instance_name();
  for (const Stored::Marks::Change& change : stored.attrs()) {
    std::optional<Attr>& value = marks->attrs[change.name()];
    if (!change.value().empty()) value = load_attrs(change.value()).begin()->second;
  }
  marks->input_names.assign(stored.input_names().begin(), stored.input_names().end());
  marks->output_names.assign(stored.output_names().begin(), stored.output_names().end());
  return marks;
}

// Releases up to 0.4.0 accepted some settings where they had no effect, and stored them. The ops
// now refuse those, so this gives each the value that says what the node has always computed.
Attrs migrated_settings(const Op& op, const Attrs& attrs, const Types& inputs) {
  if (op.name == "Resize") {
    const auto& mode = attr<std::string>(attrs, "mode");
    if (mode.starts_with("nearest") || mode == "area")
      return {{"align_corners", false}, {"antialias", false}};
  }
  if (op.name == "Pad" && attr<std::string>(attrs, "mode") != "constant" &&
      attrs.contains("value") && real_of(attrs.at("value")) != 0)
    return {{"value", int64_t{0}}};
  if ((op.name == "CrossEntropy" || op.name == "NLLLoss") && inputs.size() == 2 &&
      is_float(inputs[1].dtype) && attr<int64_t>(attrs, "ignore_index") >= 0)
    return {{"ignore_index", int64_t{-100}}};
  if (op.name == "ScaledDotProductAttention" && inputs.size() >= 3) {
    const auto heads = [&](int i) {
      return inputs[i].shape.size() < 3 ? 1 : inputs[i].shape.end()[-3];
    };
    const auto is_grouped = [&](int i) { return heads(i) > 1 && heads(i) < heads(0); };
    if (is_grouped(1) || is_grouped(2)) return {{"enable_gqa", true}};
  }
  return {};
}

// A mark from add_prim_attr would bring such a setting back when the graph is planned. Other nodes
// may share the marks and obey the setting, so this changes a copy.
std::shared_ptr<Marks> without_settings(std::shared_ptr<Marks> marks, const Op& op,
                                        const Attrs& settings) {
  const auto undoes = [&](const auto& change) {
    const Parameter* setting = find_setting(op, change.first);
    return setting != nullptr && settings.contains(setting->target) && change.second &&
           change.second != settings.at(setting->target);
  };
  if (std::ranges::none_of(marks->attrs, undoes)) return marks;
  marks = std::make_shared<Marks>(*marks);
  std::erase_if(marks->attrs, undoes);
  return marks;
}

class GraphWriter {
 public:
  explicit GraphWriter(const Ir& graph) : graph_(graph) {}

  Stored run(const std::vector<int>& outputs) {
    stored_.set_seed(graph_.seed);
    stored_.set_parallel(graph_.parallel);
    stored_.set_devices(graph_.devices);
    for (const LayerCall& call : graph_.layers) {
      const auto [layer, is_new] = layers_.try_emplace(call.marks.get(), layers_.size());
      if (is_new) store_placement(*call.marks, *stored_.add_layers());
      Stored::LayerCall& to = *stored_.add_layer_calls();
      to.set_layer(layer->second);
      if (call.outer >= 0) to.set_outer(call.outer);
    }
    for (const Node& node : graph_.nodes) store(node, *stored_.add_nodes());
    for (int output : outputs) store(output, *stored_.add_outputs());
    return std::move(stored_);
  }

 private:
  void store(int value, Stored::Result& to) const {
    to.set_node(graph_.values[value].node);
    to.set_output(value - graph_.producer(value).outputs[0]);
  }

  void store(const Node& node, Stored::Node& to) {
    to.set_op(node.op->name);
    store_attrs(node.attrs, to.mutable_attrs());
    for (int input : node.inputs) store(input, *to.add_inputs());
    for (int output : node.outputs) {
      Stored::Type& type = *to.add_outputs();
      type.set_dtype(kStoredDTypes.store(graph_.type(output).dtype));
      store_numbers(graph_.type(output).shape, type.mutable_shape());
    }
    to.set_name(node.origin.name);
    to.set_key(node.origin.key);
    const std::string_view path = node.origin.location.file;
    const auto [file, is_new_file] =
        files_.try_emplace(path.substr(path.rfind('/') + 1), files_.size());
    if (is_new_file) stored_.add_files(std::string(file->first));
    to.set_file(file->second);
    to.set_line(std::max(node.origin.location.line, 0));
    if (node.marks) {
      const auto [marks, is_new] = marks_.try_emplace(node.marks.get(), marks_.size());
      if (is_new) store_marks(*node.marks, *stored_.add_marks());
      to.set_marks(marks->second);
    }
    if (node.layer >= 0) to.set_layer_call(node.layer);
    if (node.stand_in == -1) to.set_stays(true);
    if (node.stand_in >= 0) store(*node.stand_in, *to.mutable_stand_in());
  }

  const Ir& graph_;
  Stored stored_;
  std::map<const Marks*, uint32_t> marks_;
  std::map<const LayerMarks*, uint32_t> layers_;
  std::map<std::string_view, uint32_t> files_;
};

class GraphReader {
 public:
  explicit GraphReader(const Stored& stored) : stored_(stored) {}

  std::shared_ptr<Ir> run() {
    graph_->seed = stored_.seed();
    graph_->parallel = stored_.parallel();
    graph_->devices = static_cast<int>(std::min<uint32_t>(stored_.devices(), INT_MAX));
    std::vector<std::shared_ptr<LayerMarks>> layers;
    for (const Stored::Layer& layer : stored_.layers())
      layers.push_back(load_placement<LayerMarks>(layer));
    for (const Stored::LayerCall& call : stored_.layer_calls()) {
      graph_->layers.push_back(
          {item(layers, call.layer(), "layer"), call.has_outer() ? layer_call(call.outer()) : -1});
    }
    for (const Stored::Marks& marks : stored_.marks()) marks_.push_back(load_marks(marks));
    for (const Stored::Node& node : stored_.nodes()) add(node);
    for (const Stored::Result& output : stored_.outputs())
      graph_->saved_outputs.push_back(value_of(output));
    return graph_;
  }

 private:
  int layer_call(uint32_t number) const {
    item(graph_->layers, number, "layer call");
    return static_cast<int>(number);
  }

  int value_of(const Stored::Result& result) const {
    return item(item(graph_->nodes, result.node(), "node").outputs, result.output(), "output");
  }

  // The planner's own ops trust their attributes, so a file may not name them.
  static const Op& users_op(const std::string& name) {
    static const std::set<std::string_view> kUndocumented = {
        "Input", "Parameter", "Buffer",         "Constant",  "Full",
        "Iota",  "Custom",    "CustomGradient", "IfTraining"};
    const Op& op = builtin_op(name);
    if (op.doc_text.empty() && !kUndocumented.contains(name)) {
      throw ValueError(fmt::format("a graph cannot hold the op {}", name));
    }
    return op;
  }

  bool is_sound(const Node& node, const Types& types, const Stored::Node& stored) const {
    const auto is_alike = [](const TensorType& type, const Stored::Type& other) {
      return type == TensorType{kStoredDTypes.load(other.dtype()), load_numbers(other.shape())};
    };
    const auto writes_variable = [&](int slot) {
      return is_variable(graph_->producer(node.inputs[slot]));
    };
    if (!std::equal(types.begin(), types.end(), stored.outputs().begin(), stored.outputs().end(),
                    is_alike) ||
        !std::all_of(node.op->assigned.begin(), node.op->assigned.end(), writes_variable)) {
      return false;
    }
    if (!node.op->is(kSource)) return !stored.has_value_hash();
    if (attr<std::string>(node.attrs, "name") != stored.name() ||
        graph_->sources.contains(stored.name()))
      return false;
    if (!is_input(node)) return stored.has_value_hash() || is_parameter(node);
    return !stored.has_value_hash() &&
           attr<int64_t>(node.attrs, "batch_dim") < std::ssize(types[0].shape);
  }

  void add(const Stored::Node& stored) {
    const Op& op = users_op(stored.op());
    std::vector<int> inputs;
    for (const Stored::Result& input : stored.inputs()) inputs.push_back(value_of(input));
    Attrs attrs = load_attrs(stored.attrs());
    const Attrs migrated = migrated_settings(op, attrs, graph_->types(inputs));
    for (const auto& [name, value] : migrated) attrs[name] = value;
    const Origin origin{.name = stored.name(),
                        .op = shown_name(op, attrs),
                        .location = location_at(item(stored_.files(), stored.file(), "file"),
                                                static_cast<int>(stored.line())),
                        .key = stored.key(),
                        .user_op = &op};
    const auto alone = apply_alone({.op = &op, .attrs = attrs}, graph_->types(inputs), origin);
    Node node = std::move(alone->nodes.back());
    Types types = alone->types(node.outputs);
    node.inputs = std::move(inputs);
    if (!is_sound(node, types, stored))
      throw ValueError(describe(origin) + " does not fit the rest");
    if (stored.has_marks())
      node.marks = without_settings(item(marks_, stored.marks(), "marks"), op, migrated);
    if (stored.has_layer_call()) node.layer = layer_call(stored.layer_call());
    if (stored.has_stays()) node.stand_in = -1;
    if (stored.has_stand_in()) node.stand_in = value_of(stored.stand_in());
    graph_->append(std::move(node), std::move(types));
  }

  const Stored& stored_;
  std::shared_ptr<Ir> graph_ = std::make_shared<Ir>();
  std::vector<std::shared_ptr<Marks>> marks_;
};

}  // namespace

void store_strategy(const Strategy& strategy, Messages<Stored::Sharding>* to) {
  for (const Sharding& sharding : strategy) {
    Stored::Sharding& stored = *to->Add();
    store_numbers(sharding.counts(), stored.mutable_counts());
    store_numbers(sharding.device_matrix(), stored.mutable_device_matrix());
    for (const std::string& name : sharding.axis_names()) stored.add_names(name);
    for (const std::vector<int>& axes : sharding.axes()) {
      const int64_t blocks = sharding.blocks(stored.dims_size());
      Stored::Sharding::Axes& dim = *stored.add_dims();
      dim.mutable_axes()->Add(axes.begin(), axes.end());
      if (blocks > 1) dim.set_blocks(blocks);
    }
  }
}

Strategy load_strategy(const Messages<Stored::Sharding>& from) {
  Strategy strategy;
  for (const Stored::Sharding& stored : from) {
    if (stored.device_matrix().empty()) {
      strategy.emplace_back(load_numbers(stored.counts()));
      continue;
    }
    const std::vector<std::string> names(stored.names().begin(), stored.names().end());
    std::vector<Layout::Names> dims;
    for (const Stored::Sharding::Axes& dim : stored.dims()) {
      dims.emplace_back("None");
      for (uint32_t axis : dim.axes()) dims.back().names.push_back(item(names, axis, "axis"));
    }
    strategy.push_back(Layout(load_numbers(stored.device_matrix()), names)(dims));
    for (int d = 0; d < stored.dims_size(); ++d) {
      if (stored.dims(d).has_blocks())
        strategy.back() = strategy.back().in_blocks(d, stored.dims(d).blocks());
    }
  }
  return strategy;
}

proto::Graph store_graph(const Ir& graph, const std::vector<int>& outputs) {
  return GraphWriter(graph).run(outputs);
}

std::shared_ptr<Ir> load_graph(const proto::Graph& stored) { return GraphReader(stored).run(); }

}  // namespace shardwright::internal
