#include "core/graph/ir.h"

#include <fmt/format.h>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/optim/definition.h"

namespace shardwright::internal {

std::vector<TensorType> Ir::types(const std::vector<int>& ids) const {
  std::vector<TensorType> result;
  result.reserve(ids.size());
  for (int id : ids) result.push_back(type(id));
  return result;
}

std::vector<int> Ir::append(Node node, std::vector<TensorType> types) {
  node.outputs.clear();
  for (TensorType& type : types) {
    node.outputs.push_back(static_cast<int>(values.size()));
    values.push_back({std::move(type), static_cast<int>(nodes.size())});
  }
  if (node.op->is(kSource) && node.attrs.contains("name")) {
    sources[attr<std::string>(node.attrs, "name")] = node.outputs[0];
  }
  if (layer >= 0) node.layer = layer;
  nodes.push_back(std::move(node));
  return nodes.back().outputs;
}

std::vector<std::vector<int>> readers(const Ir& ir) {
  std::vector<std::vector<int>> result(ir.values.size());
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    for (int input : ir.nodes[n].inputs) result[input].push_back(n);
  }
  return result;
}

std::vector<std::pair<int, int>> assignments_of(const Node& node) {
  std::vector<std::pair<int, int>> found;
  size_t output = node.outputs.size() - node.op->assigned.size();
  for (int slot : node.op->assigned) found.emplace_back(node.inputs[slot], node.outputs[output++]);
  return found;
}

bool is_variable(const Node& node) {
  return is_parameter(node) || node.op->is(SourceKind::kBuffer);
}

bool is_state_name(std::string_view name) { return has_state_suffix(name); }

bool is_free_name(std::string_view name) {
  return !name.empty() && name.find('$') == std::string_view::npos && !is_state_name(name);
}

std::string describe(const Location& location) {
  if (location.line <= 0) return "";
  const std::string_view path = location.file;
  return fmt::format("{}:{}: ", path.substr(path.rfind('/') + 1), location.line);
}

std::string describe(const Origin& origin) {
  const std::string text =
      fmt::format("{}{} \"{}\"", describe(origin.location), origin.op, origin.name);
  return origin.io_names.empty() ? text : fmt::format("{} ({})", text, origin.io_names);
}

std::string describe(const Ir& ir) {
  std::string text;
  for (const Node& node : ir.nodes) {
    std::vector<std::string> outputs;
    for (int id : node.outputs)
      outputs.push_back(fmt::format("%{}: {}", id, describe(ir.type(id))));
    text += fmt::format("{} = {}({}{})", fmt::join(outputs, ", "), shown_name(*node.op, node.attrs),
                        node.inputs.empty() ? "" : "%", fmt::join(node.inputs, ", %"));
    if (node.marks) {
      if (!node.marks->instance_name.empty()) text += fmt::format(" \"{}\"", name_of(node));
      const std::string notes = describe(*node.marks);
      if (!notes.empty()) text += fmt::format(" {{{}}}", notes);
    }
    text += '\n';
  }
  return text;
}

}  // namespace shardwright::internal
