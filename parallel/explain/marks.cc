// A plan's choices as the Python that would make them.
#include "core/graph/marks.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/op/op.h"
#include "parallel/explain/tables.h"
#include "parallel/planned.h"

namespace shardwright {
namespace internal {
namespace {

// A Python literal, whatever the text holds.
std::string literal(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    result += code < ' ' || c == '"' || c == '\\' || code == 0x7f ? fmt::format("\\x{:02x}", code)
                                                                  : std::string(1, c);
  }
  return result + '"';
}

// A shell pattern that matches only `name`.
std::string exactly(std::string_view name) {
  std::string pattern;
  for (const char c : name) {
    if (c == '*' || c == '?' || c == '[' || c == '\\') pattern += '\\';
    pattern += c;
  }
  return pattern;
}

std::string tuple_of(const Row& items) {
  return fmt::format("({}{})", fmt::join(items, ", "), items.size() == 1 ? "," : "");
}

class MarkWriter {
 public:
  std::string write(const Ir& graph) {
    std::vector<std::pair<const Node*, Row>> nodes;
    for (const Node& node : graph.nodes) nodes.emplace_back(&node, calls_of(node));
    // Whether every node that a pattern matches has this mark.
    std::map<std::pair<std::string, std::string>, bool> known;
    const auto holds_for = [&](const std::string& pattern, size_t kind, const std::string& call) {
      const auto [entry, is_new] = known.try_emplace({pattern, call});
      if (!is_new || pattern.find('*') == std::string::npos) return entry->second;
      return entry->second = std::ranges::all_of(nodes, [&](const auto& each) {
               return each.second[kind] == call ||
                      fnmatch(pattern.c_str(), each.first->origin.name.c_str(), 0) != 0;
             });
    };
    std::string text;
    std::set<std::string> written;
    for (const auto& [node, calls] : nodes) {
      for (size_t kind = 0; kind < calls.size(); ++kind) {
        if (calls[kind].empty()) continue;
        const std::string& name = node->origin.name;
        const bool is_shared = holds_for(pattern_of(*node), kind, calls[kind]);
        const std::string line =
            node->op->is(kSource)
                ? fmt::format("g.tensor({}).primitive.{}\n", literal(name), calls[kind])
                : fmt::format("for p in g.primitives({}): p.{}\n",
                              literal(is_shared ? pattern_of(*node) : exactly(name)), calls[kind]);
        if (written.insert(line).second) text += line;
      }
    }
    std::string definitions;
    for (size_t i = 0; i < layouts_.size(); ++i)
      definitions += fmt::format("{} = {}\n", layout_name(i), layouts_[i]);
    return definitions + text;
  }

 private:
  static std::string pattern_of(const Node& node) {
    return without_numbers(exactly(node.origin.name));
  }

  static std::string layout_name(size_t number) {
    return number == 0 ? "layout" : fmt::format("layout{}", number + 1);
  }

  std::string spell(const Sharding& sharding) {
    if (!sharding.is_named()) return sharding.to_string();
    Row sizes;
    Row names;
    for (int64_t size : sharding.device_matrix()) sizes.push_back(std::to_string(size));
    for (const std::string& name : sharding.axis_names()) names.push_back(literal(name));
    const std::string layout = fmt::format("sw.Layout({}, {})", tuple_of(sizes), tuple_of(names));
    const size_t number = std::ranges::find(layouts_, layout) - layouts_.begin();
    if (number == layouts_.size()) layouts_.push_back(layout);
    Row dims;
    std::string blocks;
    for (const std::vector<int>& axes : sharding.axes()) {
      Row named;
      for (int axis : axes) named.push_back(names[axis]);
      if (const int64_t count = sharding.blocks(dims.size()); count > 1)
        blocks += fmt::format(".in_blocks({}, {})", dims.size(), count);
      dims.push_back(named.empty() ? "None" : named.size() == 1 ? named[0] : tuple_of(named));
    }
    return fmt::format("{}({}){}", layout_name(number), fmt::join(dims, ", "), blocks);
  }

  std::string spell(const Strategy& strategy) {
    Row items;
    for (const Sharding& sharding : strategy) items.push_back(spell(sharding));
    return tuple_of(items);
  }

  Row calls_of(const Node& node) {
    Row calls(3);
    if (node.origin.recompute) calls[2] = "recompute()";
    // Sources and matmuls are never recomputed unasked, so they need no mark to forbid it.
    if (node.origin.no_recompute && !node.op->is(kSource) && !node.op->is(kMatrix))
      calls[2] = "recompute(False)";
    if (!node.marks) return calls;
    const Marks& marks = *node.marks;
    if (marks.stage >= 0) calls[1] = fmt::format("set_stage({})", marks.stage);
    if (!marks.in_strategy.empty()) {
      calls[0] = "shard(" + spell(marks.in_strategy);
      calls[0] += (marks.out_strategy.empty() ? "" : ", " + spell(marks.out_strategy)) + ")";
    }
    return calls;
  }

  Row layouts_;
};

}  // namespace
}  // namespace internal

std::string Plan::marks() const {
  const PlanOptions& given = options();
  const bool obeys = given.mode == Mode::kSemiAuto || given.mode == Mode::kAuto;
  return fmt::format(
      "{}choices = dict(devices={}, num_micro_batches={}, pipeline_schedule=\"{}\", "
      "virtual_stages={}, zero={}, zero_group={})\n",
      obeys ? internal::MarkWriter().write(*planned_->graph) : "", given.devices,
      given.num_micro_batches, internal::name_of(given.pipeline_schedule),
      std::max(given.virtual_stages, 1), given.zero, given.zero_group);
}

}  // namespace shardwright
