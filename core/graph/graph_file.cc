#include "core/graph/graph_file.h"

#include <fmt/format.h>

#include <climits>

#include "core/graph/graph_proto.h"
#include "core/graph/marks.h"
#include "core/io/files.h"
#include "core/io/types_proto.h"
#include "core/op/op.h"

namespace shardwright {
namespace {

using internal::as_text;
using internal::Ir;
using internal::refuse_file;
using internal::stored_hash;

constexpr std::string_view kMagic = "shardwright-graph";
constexpr uint64_t kVersion = 1;

// The header follows the magic number. The message comes next, and then the given first values.
struct Header {
  uint64_t version = kVersion;
  uint64_t message_bytes = 0;
  uint64_t message_hash = 0;
};

// The file's bytes, taken from the front.
class Contents {
 public:
  explicit Contents(const std::filesystem::path& path)
      : path_(path), file_(path), left_(file_.bytes()) {
    if (!left_.starts_with(kMagic))
      refuse_file(path, "is not a Shardwright graph, as Graph.save writes");
    take(kMagic.size());
  }

  std::string_view take(uint64_t bytes, std::optional<uint64_t> hash = std::nullopt) {
    if (bytes > left_.size()) refuse_file(path_, "is truncated");
    const std::string_view taken = left_.substr(0, bytes);
    if (hash && stored_hash(taken) != hash) refuse_damaged();
    left_.remove_prefix(bytes);
    return taken;
  }

  bool at_end() const { return left_.empty(); }
  [[noreturn]] void refuse_damaged() const { refuse_file(path_, "is damaged"); }

 private:
  const std::filesystem::path& path_;
  internal::MappedFile file_;
  std::string_view left_;
};

}  // namespace

void save(const Graph& graph, const std::filesystem::path& path,
          const std::vector<Tensor>& outputs) {
  for (const Tensor& output : outputs) {
    if (Graph::of(output) == graph) continue;
    throw ValueError(fmt::format("the output \"{}\" belongs to another graph", output.name()));
  }
  const std::vector<int> values = internal::values_of(outputs.empty() ? graph.outputs() : outputs);
  const std::shared_ptr<Ir> resolved = internal::resolve_marks(internal::GraphAccess::ir(graph));
  proto::Graph stored = store_graph(*resolved, values);
  auto arrays = resolved->arrays;
  for (const auto& [name, value] : resolved->files) {
    arrays[name] =
        std::make_shared<const Array>(read_box(value, internal::whole_box(value.shape))
                                          .cast(resolved->type(resolved->sources.at(name)).dtype));
  }
  std::vector<std::string_view> parts(3);
  for (int n = 0; n < stored.nodes_size(); ++n) {
    const auto given = arrays.find(resolved->nodes[n].origin.name);
    if (given == arrays.end() || !resolved->nodes[n].op->is(internal::kSource)) continue;
    stored.mutable_nodes(n)->set_value_hash(
        stored_hash(parts.emplace_back(as_text(given->second->bytes()))));
  }
  if (stored.ByteSizeLong() > INT_MAX)
    throw ValueError("the graph's nodes are past the limit of 2 GiB");
  const std::string message = stored.SerializeAsString();
  const Header header{.message_bytes = message.size(), .message_hash = stored_hash(message)};
  parts[0] = kMagic;
  parts[1] = as_text(std::as_bytes(std::span(&header, 1)));
  parts[2] = message;
  internal::write_atomically(path, parts);
}

Graph load(const std::filesystem::path& path) {
  Contents contents(path);
  const auto next = [&] {
    return internal::number_at<uint64_t>(contents.take(sizeof(uint64_t)), 0);
  };
  const Header header{next(), next(), next()};
  if (header.version < 1 || header.version > kVersion) {
    refuse_file(path,
                fmt::format("has format version {}, and this Shardwright reads versions up to {}",
                            header.version, kVersion));
  }
  const std::string_view message = contents.take(header.message_bytes, header.message_hash);
  proto::Graph stored;
  if (message.size() > INT_MAX ||
      !stored.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
    contents.refuse_damaged();
  }
  std::shared_ptr<Ir> graph;
  try {
    graph = internal::load_graph(stored);
  } catch (const Error& error) {
    refuse_file(path, fmt::format("is damaged, or from a later release: {}", error.what()));
  }
  for (int n = 0; n < stored.nodes_size(); ++n) {
    const proto::Graph::Node& node = stored.nodes(n);
    if (!node.has_value_hash()) continue;
    const internal::TensorType& type = graph->type(graph->nodes[n].outputs[0]);
    const std::string_view bytes = contents.take(type.bytes(), node.value_hash());
    graph->arrays[node.name()] = std::make_shared<const Array>(
        Array::from_bytes(type.dtype, type.shape, std::as_bytes(std::span(bytes))));
  }
  if (!contents.at_end()) contents.refuse_damaged();
  return internal::GraphAccess::make(graph);
}

}  // namespace shardwright
