#include <fmt/format.h>

#include "core/op.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

// Ids that go straight to a table or a loss must name one of its rows or classes.
void check_ids(const Ir& graph, const Node& node, const std::string& name, const Array& ids) {
  const bool gathers = node.op->name == "Gather";
  const Shape& shape = graph.type(node.inputs[0]).shape;
  const int64_t axis = gathers ? attr<int64_t>(node.attrs, "axis") : -1;
  const int64_t count = shape[axis < 0 ? axis + std::ssize(shape) : axis];
  const int64_t ignored = gathers ? 0 : attr<int64_t>(node.attrs, "ignore_index");
  for (int64_t i = 0; i < ids.size(); ++i) {
    const auto id = static_cast<int64_t>(ids.get(i));
    if ((id >= 0 && id < count) || id == ignored) continue;
    throw ValueError(
        fmt::format("{}: element {} of the feed \"{}\" is {}, but must be from 0 to {}",
                    describe(node.origin), i, name, id, count - 1));
  }
}

}  // namespace

void check_feeds(const Planned& planned, const Arrays& feeds) {
  const Ir& graph = *planned.graph;
  for (const auto& [name, type] : planned.inputs) {
    const std::string what = describe(graph.producer(graph.sources.at(name)).origin);
    const auto feed = feeds.find(name);
    if (feed == feeds.end())
      throw ValueError(fmt::format("{}: it needs a feed of {}", what, describe(type)));
    const Array& given = feed->second;
    if (given.shape() != type.shape) {
      throw ValueError(fmt::format("{}: its feed has shape {}, but must have {}", what,
                                   to_string(given.shape()), to_string(type.shape)));
    }
    if (is_float(given.dtype()) && !is_float(type.dtype)) {
      throw TypeError(fmt::format("{}: its feed is {}, but must be {}", what,
                                  to_string(given.dtype()), to_string(type.dtype)));
    }
  }
  for (const Node& node : graph.nodes) {
    if ((node.op->name != "Gather" && node.op->name != "CrossEntropy") ||
        !planned.places.contains(node.outputs[0]))
      continue;
    const Node& ids = graph.producer(node.inputs[1]);
    if (ids.op->name == "Input") check_ids(graph, node, ids.origin.name, feeds.at(ids.origin.name));
  }
}

}  // namespace shardwright::internal
