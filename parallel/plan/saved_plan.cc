#include "parallel/plan/saved_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/graph_proto.h"
#include "core/graph/marks.h"
#include "core/io/files.h"
#include "core/op/op.h"
#include "parallel/search/search.h"
#include "proto/choices.pb.h"

namespace shardwright {
namespace internal {
namespace {

constexpr std::string_view kChoicesFormat = "shardwright-choices";
constexpr int kFormatVersion = 1;
constexpr size_t kMostBytes = 256 << 20;

// Nodes made after the outputs are no part of the plan.
int nodes_needed(const Planned& planned) {
  return planned.graph->values[*std::ranges::max_element(planned.outputs)].node + 1;
}

// The nodes that a file numbers, and their hash.
struct GraphOutline {
  std::vector<int> nodes;  // -1 for one that only the file's graph had.
  uint64_t hash = 0;
};

// A plan also serves some graphs that differ from its own. Those are outlined as its own was.
enum class Outlined : uint8_t {
  kExactly,
  kWithoutDropout,  // Attention is then the fused op, which has a second output.
  // Up to 0.4.0, attention with dropout took its starts as the mask `starts <= keys`, and a 16-bit
  // parameter was a cast of a float32 one.
  kAsFirstReleased,
};

bool takes_only_starts(const Ir& graph, const Node& node) {
  return !node.op->fused_op.empty() && node.inputs.size() == 4 &&
         is_integer(graph.type(node.inputs[3]).dtype) &&
         graph.type(node.inputs[3]).shape.size() == 2;
}

// Makes the sharding of such a mask, [batch, 1, seq, keys], that of the starts.
void keep_batch_and_queries(proto::Graph::Sharding& sharding) {
  const auto drop_heads_and_keys = [](auto& dims) {
    if (dims.size() != 4) return;
    dims.RemoveLast();
    dims.SwapElements(1, 2);
    dims.RemoveLast();
  };
  drop_heads_and_keys(*sharding.mutable_counts());
  drop_heads_and_keys(*sharding.mutable_dims());
}

GraphOutline outline_of(const Planned& planned, Outlined how = Outlined::kExactly) {
  const bool as_if_none = how == Outlined::kWithoutDropout;
  const Ir& graph = *planned.graph;
  GraphOutline outline;
  std::string text;
  std::vector<int> numbers(graph.values.size());
  int values = 0;
  for (int n = 0; n < nodes_needed(planned); ++n) {
    const Node& node = graph.nodes[n];
    std::vector<int> inputs = node.inputs;
    for (int& input : inputs) input = numbers[input];
    if (as_if_none && node.op->is(kDropsOut)) {
      numbers[node.outputs[0]] = inputs[0];
      continue;
    }
    if (how == Outlined::kAsFirstReleased && takes_only_starts(graph, node)) {
      const Shape& starts = graph.type(node.inputs[3]).shape;
      text += fmt::format("Iota()[{1}]Reshape({2})[{0},1,{1},1]LessEqual({3},{4})[{0},1,{1},{1}]",
                          starts[0], starts[1], inputs[3], values + 1, values);
      outline.nodes.insert(outline.nodes.end(), 3, -1);
      values += 3;
      inputs[3] = values - 1;
    }
    const bool fused = as_if_none && !node.op->fused_op.empty() && inputs.size() == 3;
    outline.nodes.push_back(n);
    text +=
        fmt::format("{}({})", fused ? node.op->fused_op : node.op->name, fmt::join(inputs, ","));
    for (int output : node.outputs) {
      text += fmt::format("[{}]", fmt::join(graph.type(output).shape, ","));
      numbers[output] = values++;
    }
    if (const TensorType& type = graph.type(node.outputs[0]);
        how == Outlined::kAsFirstReleased && is_parameter(node) && is_half(type.dtype)) {
      text += fmt::format("Cast({})[{}]", values - 1, fmt::join(type.shape, ","));
      outline.nodes.push_back(-1);
      numbers[node.outputs[0]] = values++;
    }
    if (!fused) continue;
    const Shape& shape = graph.type(node.outputs[0]).shape;
    text += fmt::format("[{},{},{}]", shape[0], shape[2], shape[1]);
    ++values;
  }
  outline.hash = stored_hash(text);
  return outline;
}

proto::Choices read_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::string_view bytes = file.bytes();
  proto::Choices stored;
  stored.set_format(std::string(kChoicesFormat));
  if (!bytes.starts_with(stored.SerializeAsString()))
    refuse_file(path, "is not a saved plan, such as `shardwright plan --save` writes");
  if (bytes.size() > kMostBytes) refuse_file(path, "is over 256 MiB, the most for a saved plan");
  const auto hash = number_at<uint64_t>(bytes, std::ssize(bytes) - int64_t{sizeof(uint64_t)});
  bytes.remove_suffix(sizeof hash);
  if (hash != stored_hash(bytes) ||
      !stored.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    refuse_file(path, "is truncated or damaged");
  if (stored.version() > kFormatVersion) {
    refuse_file(path,
                fmt::format("has format version {}, and this Shardwright reads versions up to {}",
                            stored.version(), kFormatVersion));
  }
  return stored;
}

// The value of an enum that `name_of` calls `name`.
template <typename Enum, typename Name>
Enum named(const std::string& name, Enum last, const Name& name_of,
           const std::filesystem::path& path) {
  for (int number = 0; number <= static_cast<int>(last); ++number) {
    if (name_of(static_cast<Enum>(number)) == name) return static_cast<Enum>(number);
  }
  refuse_file(path, fmt::format("has the unknown setting \"{:.40}\"", name));
}

PlanOptions options_of(const proto::Choices& stored, PlanOptions options,
                       const std::filesystem::path& path) {
  const auto spelled = [](auto value) { return to_string(value); };
  options.mode = Mode::kSemiAuto;
  options.devices = stored.devices();
  options.parallel.clear();
  options.num_micro_batches = stored.num_micro_batches();
  options.pipeline_schedule = named(
      stored.pipeline_schedule(), PipelineSchedule::kZeroBubble,
      [](PipelineSchedule value) { return name_of(value); }, path);
  options.virtual_stages = stored.virtual_stages();
  options.zero = stored.zero();
  options.zero_group = stored.zero_group();
  options.device = named(stored.device(), DeviceKind::kCuda, spelled, path);
  options.precision = named(stored.precision(), Precision::kFp64, spelled, path);
  options.fused_attention = stored.fused_attention();
  options.deterministic = stored.deterministic();
  return options;
}

}  // namespace

void save_plan(const Plan& plan, const std::filesystem::path& path, const ModelFlags& flags) {
  const Planned& planned = PlanAccess::get(plan);
  const PlanOptions& options = planned.options;
  proto::Choices stored;
  stored.set_format(std::string(kChoicesFormat));
  stored.set_version(kFormatVersion);
  stored.set_graph_hash(outline_of(planned).hash);
  for (int n = 0; n < nodes_needed(planned); ++n) {
    const Node& node = planned.graph->nodes[n];
    const bool obeyed =
        node.marks && (options.mode == Mode::kSemiAuto || options.mode == Mode::kAuto);
    if (!obeyed && !node.origin.recompute) continue;
    proto::Choices::Marks& marks = *stored.add_marks();
    marks.set_node(n);
    marks.set_recompute(node.origin.recompute);
    if (!obeyed) continue;
    store_strategy(node.marks->in_strategy, marks.mutable_in_strategy());
    store_strategy(node.marks->out_strategy, marks.mutable_out_strategy());
    store_strategy(node.marks->attention_strategy, marks.mutable_attention_strategy());
    if (node.marks->stage >= 0) marks.set_stage(node.marks->stage);
    marks.set_searched(node.marks->searched);
  }
  stored.set_devices(options.devices);
  stored.set_num_micro_batches(options.num_micro_batches);
  stored.set_pipeline_schedule(std::string(name_of(options.pipeline_schedule)));
  stored.set_virtual_stages(options.virtual_stages);
  stored.set_zero(options.zero);
  stored.set_zero_group(options.zero_group);
  stored.set_device(to_string(options.device));
  stored.set_precision(to_string(options.precision));
  stored.set_fused_attention(options.fused_attention);
  stored.set_deterministic(options.deterministic);
  stored.set_parallel(plan.parallel());
  stored.mutable_model()->set_model(flags.model);
  stored.mutable_model()->set_global_batch(flags.global_batch);
  stored.mutable_model()->set_seq(flags.seq);
  stored.mutable_model()->set_loss(flags.loss);
  const std::string bytes = stored.SerializeAsString();
  const uint64_t hash = stored_hash(bytes);
  const std::array<std::string_view, 2> parts = {bytes,
                                                 as_text(std::as_bytes(std::span(&hash, 1)))};
  write_atomically(path, parts);
}

SavedChoices read_choices(const std::filesystem::path& path, PlanOptions options) {
  const proto::Choices stored = read_file(path);
  const proto::Choices::Model& model = stored.model();
  return {{model.model(), model.global_batch(), model.seq(), model.loss()},
          options_of(stored, std::move(options), path)};
}

Plan plan_as_saved(const std::filesystem::path& path, Planned request) {
  const proto::Choices stored = read_file(path);
  GraphOutline outline = outline_of(request);
  for (const Outlined how : {Outlined::kWithoutDropout, Outlined::kAsFirstReleased}) {
    if (stored.graph_hash() != outline.hash) outline = outline_of(request, how);
  }
  if (stored.graph_hash() != outline.hash) {
    refuse_file(path,
                "is the plan of another graph, or of this one at another batch or sequence length, "
                "or with other adapters or packing");
  }
  const auto graph = std::make_shared<Ir>(*request.graph);
  const std::span nodes = std::span(graph->nodes).first(nodes_needed(request));
  for (Node& node : nodes) {
    node.origin.recompute = false;
    if (!node.marks) continue;
    node.marks = std::make_shared<Marks>(*node.marks);
    node.marks->in_strategy = node.marks->out_strategy = node.marks->attention_strategy = {};
    node.marks->stage = -1;
  }
  for (proto::Choices::Marks marks : stored.marks()) {
    if (marks.node() >= outline.nodes.size())
      refuse_file(path, "marks a node that the graph lacks");
    if (outline.nodes[marks.node()] < 0) continue;
    Node& node = nodes[outline.nodes[marks.node()]];
    node.origin.recompute =
        marks.recompute() && node.op->assigned.empty() && !node.origin.no_recompute;
    if (!node.marks) node.marks = std::make_shared<Marks>();
    if (takes_only_starts(*graph, node) && marks.in_strategy_size() == 4)
      keep_batch_and_queries(*marks.mutable_in_strategy(3));
    node.marks->in_strategy = load_strategy(marks.in_strategy());
    node.marks->out_strategy = load_strategy(marks.out_strategy());
    node.marks->attention_strategy = load_strategy(marks.attention_strategy());
    if (marks.has_stage())
      node.marks->stage = static_cast<int>(std::min<uint32_t>(marks.stage(), INT32_MAX));
    node.marks->searched = marks.searched();
  }
  request.graph = graph;
  request.options = options_of(stored, request.options, path);
  request.parallel = stored.parallel();
  return fulfil(std::move(request));
}

}  // namespace internal

void Plan::save(const std::filesystem::path& path) const { internal::save_plan(*this, path, {}); }

Plan load_plan(const std::filesystem::path& path, const std::vector<Tensor>& outputs,
               const PlanOptions& options) {
  return internal::require_memory(
      internal::plan_as_saved(path, internal::request_for(outputs, options)));
}

}  // namespace shardwright
