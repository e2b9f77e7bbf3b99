#include "parallel/plan/feeds.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

// The input or constant of integers that a value has every element of, if there is one.
const Node* source_behind(const Ir& graph, int value) {
  const Node* node = &graph.producer(value);
  while (node->op->is(kFree) && node->inputs.size() == 1 &&
         element_count(graph.type(node->inputs[0]).shape) ==
             element_count(graph.type(node->outputs[0]).shape)) {
    node = &graph.producer(node->inputs[0]);
  }
  const bool is_given = is_input(*node) || node->op->is(SourceKind::kConstant);
  return is_given && is_integer(graph.type(node->outputs[0]).dtype) ? node : nullptr;
}

// The place and the text of the first integer that `is_sound` refuses.
template <typename Test>
std::optional<std::pair<int64_t, std::string>> find_unsound(const Array& array,
                                                            const Test& is_sound) {
  const auto find = [&](const auto& values) -> std::optional<std::pair<int64_t, std::string>> {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (!is_sound(values[i])) return std::pair(i, std::to_string(values[i]));
    }
    return std::nullopt;
  };
  return array.dtype() == DType::kUInt64 ? find(array.values_as<uint64_t>())
                                         : find(array.values_as<int64_t>());
}

// An imported input that decided a shape keeps its example's value.
void check_fixed(const Ir& graph, const std::string& name, const Array& feed) {
  const int value = graph.sources.at(name);
  const Attrs& attrs = graph.producer(value).attrs;
  if (!attrs.contains("fixed")) return;
  const Array given = feed.cast(graph.type(value).dtype);
  const Attr numbers =
      is_float(given.dtype()) ? Attr(given.values()) : Attr(given.values_as<int64_t>());
  if (numbers == attrs.at("fixed")) return;
  throw ValueError(
      fmt::format("{}: the graph was imported for one value of it ({}), and its feed has another. "
                  "Import the model again with that as the example.",
                  describe_source(graph, name), describe(Attrs{{name, attrs.at("fixed")}})));
}

}  // namespace

std::vector<IdRange> find_id_ranges(const Planned& planned) {
  const Ir& graph = *planned.graph;
  std::vector<IdRange> ranges;
  for (const Node& node : graph.nodes) {
    if (!node.op->ids_fn || node.stand_in.value_or(-1) >= 0) continue;
    const Ids ids = node.op->ids_fn(graph.types(node.inputs), node.attrs);
    const Node* source = source_behind(graph, node.inputs[ids.input]);
    if (source == nullptr || !planned.places.contains(node.outputs[0])) continue;
    ranges.push_back(
        {source->origin.name, describe(node.origin), ids.lowest, ids.count, ids.ignored});
  }
  return ranges;
}

std::string describe_source(const Ir& graph, std::string_view name) {
  return describe(graph.producer(graph.sources.find(name)->second).origin);
}

bool is_input(const Ir& graph, std::string_view name) {
  const auto source = graph.sources.find(name);
  return source != graph.sources.end() && is_input(graph.producer(source->second));
}

void check_input_name(const Ir& graph, const std::string& name) {
  if (is_input(graph, name)) return;
  std::vector<std::string> inputs;
  for (const auto& [source, value] : graph.sources) {
    if (is_input(graph, source) && !source.starts_with('$')) {
      inputs.push_back(
          fmt::format("\n  {}, {}", describe_source(graph, source), describe(graph.type(value))));
    }
  }
  throw ValueError(fmt::format(
      "{}. The graph {}{}",
      graph.sources.contains(name) ? describe_source(graph, name) + ": it is not an input to feed"
                                   : fmt::format("there is no input \"{}\" to feed", name),
      inputs.empty() ? "has no inputs." : "has these inputs:", fmt::join(inputs, "")));
}

void check_elements(const Ir& graph, const std::string& name, const Array& values,
                    std::string_view what, int64_t first) {
  const DType dtype = graph.type(graph.sources.at(name)).dtype;
  if (is_float(dtype) || values.dtype() == dtype) return;
  if (is_float(values.dtype())) {
    throw TypeError(fmt::format(
        "{}: {} is {}, but must be {}, or of an integer type with values that fit it",
        describe_source(graph, name), what, to_string(values.dtype()), to_string(dtype)));
  }
  const int64_t lowest = lowest_of(dtype);
  const uint64_t highest = highest_of(dtype);
  const auto unsound = find_unsound(values, [&](auto value) {
    return std::cmp_greater_equal(value, lowest) && std::cmp_less_equal(value, highest);
  });
  if (!unsound) return;
  throw ValueError(fmt::format("{}: element {} of {} is {}, but {} holds only {} to {}",
                               describe_source(graph, name), first + unsound->first, what,
                               unsound->second, to_string(dtype), lowest, highest));
}

void check_ids(const Planned& planned, const std::string& name, const Array& values,
               std::string_view what, int64_t first) {
  for (const IdRange& range : planned.id_ranges) {
    if (range.input != name) continue;
    const auto unsound = find_unsound(values, [&](auto id) {
      return (std::cmp_greater_equal(id, range.lowest) && std::cmp_less(id, range.count)) ||
             (range.ignored && std::cmp_equal(id, *range.ignored));
    });
    if (!unsound) continue;
    throw ValueError(fmt::format("{}: element {} of {} is {}, but must be from {} to {}{}",
                                 range.reader, first + unsound->first, what, unsound->second,
                                 range.lowest, range.count - 1,
                                 range.ignored ? fmt::format(", or {}", *range.ignored) : ""));
  }
}

void check_needed_feeds(const Planned& planned, const Arrays& feeds) {
  const Ir& graph = *planned.graph;
  for (const auto& [name, type] : planned.inputs) {
    const auto feed = feeds.find(name);
    if (feed == feeds.end()) {
      throw ValueError(fmt::format("{}: its feed is missing. It needs a feed of {}",
                                   describe_source(graph, name), describe(type)));
    }
    const Array& given = feed->second;
    if (given.shape() != type.shape) {
      throw ValueError(fmt::format("{}: its feed has shape {}, but must have {}",
                                   describe_source(graph, name), to_string(given.shape()),
                                   to_string(type.shape)));
    }
    check_elements(graph, name, given, "its feed");
    check_ids(planned, name, given, fmt::format("the feed \"{}\"", name));
  }
}

void check_feeds(const Planned& planned, const Arrays& feeds) {
  for (const auto& [name, feed] : feeds) {
    check_input_name(*planned.graph, name);
    check_fixed(*planned.graph, name, feed);
  }
  check_needed_feeds(planned, feeds);
}

Array as_declared(const Planned& planned, size_t output, Array value) {
  const DType declared = planned.graph->type(planned.outputs[output]).dtype;
  if (planned.options.precision != Precision::kFp64 && value.dtype() != declared)
    return value.cast(declared);
  return value;
}

}  // namespace shardwright::internal
