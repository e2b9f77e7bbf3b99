#include "core/graph/marks.h"

#include <fmt/format.h>

#include "core/op/op.h"
#include "core/ops/custom.h"

namespace shardwright::internal {
namespace {

std::string io_names(const Marks& marks) {
  std::string text = fmt::format("{}", fmt::join(marks.input_names, ", "));
  if (marks.output_names.empty()) return text;
  return fmt::format("{}{}-> {}", text, text.empty() ? "" : " ",
                     fmt::join(marks.output_names, ", "));
}

// The marks of one call of a layer, with those that it inherits from the layers around it.
struct Inherited {
  int stage = -1;
  int segment = -1;           // The innermost call with a recompute flag, if that flag is true.
  bool no_recompute = false;  // Whether that flag is false.
};

// An outer call comes before the calls inside it.
std::vector<Inherited> inherit(const std::vector<LayerCall>& calls) {
  std::vector<Inherited> all;
  for (const LayerCall& call : calls) {
    Inherited own = call.outer < 0 ? Inherited() : all[call.outer];
    if (call.marks->stage >= 0) own.stage = call.marks->stage;
    if (const std::optional<bool> mode = call.marks->recompute) {
      own.segment = *mode ? static_cast<int>(all.size()) : -1;
      own.no_recompute = !*mode;
    }
    all.push_back(own);
  }
  return all;
}

bool says_nothing(const Marks& marks) {
  return marks.stage < 0 && marks.in_strategy.empty() && marks.attrs.empty() &&
         marks.input_names.empty() && marks.output_names.empty();
}

void freeze(Node& node, const Inherited& layer) {
  static const Marks kNone;
  const Marks& marks = node.marks ? *node.marks : kNone;
  node.origin = origin_of(node);
  if (const auto chosen = marks.attrs.find(kExpansionAttr);
      chosen != marks.attrs.end() && chosen->second)
    node.attrs[kExpansionAttr] = chosen->second.value_or(false);
  node.origin.segment = layer.segment;
  node.origin.recompute = marks.recompute.value_or(layer.segment >= 0) && node.op->assigned.empty();
  node.origin.no_recompute = !marks.recompute.value_or(!layer.no_recompute);
  if (says_nothing(marks) && layer.stage < 0) {
    node.marks = nullptr;
    return;
  }
  auto frozen = std::make_shared<Marks>(marks);
  if (frozen->stage < 0) frozen->stage = layer.stage;
  frozen->instance_name.clear();
  frozen->check_elim = nullptr;
  node.marks = std::move(frozen);
}

}  // namespace

std::string name_of(const Node& node) {
  const std::string& given = node.origin.name;
  if (!node.marks || node.marks->instance_name.empty() || node.op->is(kSource)) return given;
  return given.substr(0, given.rfind('.') + 1) + node.marks->instance_name;
}

Origin origin_of(const Node& node) {
  Origin origin = node.origin;
  if (!node.marks) return origin;
  origin.name = name_of(node);
  origin.io_names = io_names(*node.marks);
  return origin;
}

std::string describe(const Marks& marks) {
  Attrs added;
  for (const auto& [name, value] : marks.attrs) {
    if (value) added[name] = *value;
  }
  const std::string names = io_names(marks);
  return names + (names.empty() || added.empty() ? "" : "; ") + describe(added);
}

std::shared_ptr<const Ir> snapshot(const std::shared_ptr<Ir>& graph) {
  const std::shared_ptr<Ir> copy = resolve_marks(graph);
  const std::vector<Inherited> layers = inherit(copy->layers);
  for (Node& node : copy->nodes) {
    // Parameters and constants go with their users, wherever they were made.
    freeze(node, node.layer < 0 || node.inputs.empty() ? Inherited() : layers[node.layer]);
    node.layer = -1;
  }
  copy->layers.clear();
  return copy;
}

}  // namespace shardwright::internal
