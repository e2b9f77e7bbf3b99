#include "core/ir.h"

#include <fmt/format.h>

#include "core/op.h"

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

std::string describe(const Origin& origin) {
  std::string text;
  if (origin.location.line > 0) {
    const std::string_view path = origin.location.file;
    text = fmt::format("{}:{}: ", path.substr(path.rfind('/') + 1), origin.location.line);
  }
  return text + fmt::format("{} \"{}\"", origin.op, origin.name);
}

std::string describe(const Ir& ir) {
  std::string text;
  for (const Node& node : ir.nodes) {
    std::vector<std::string> outputs;
    for (int id : node.outputs)
      outputs.push_back(fmt::format("%{}: {}", id, describe(ir.type(id))));
    text += fmt::format("{} = {}({}{})\n", fmt::join(outputs, ", "), node.op->name,
                        node.inputs.empty() ? "" : "%", fmt::join(node.inputs, ", %"));
  }
  return text;
}

}  // namespace shardwright::internal
