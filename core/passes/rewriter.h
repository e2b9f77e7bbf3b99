// Building a new graph from an old one, node by node.
#pragma once

#include <memory>
#include <vector>

#include "core/op/op.h"

namespace shardwright::internal {

struct Rewritten {
  std::shared_ptr<Ir> ir;
  std::vector<int> map;  // For each old value, the new one, or -1.
};

class Rewriter {
 public:
  explicit Rewriter(const Ir& from);

  const std::shared_ptr<Ir>& ir() const { return result_.ir; }

  // Makes `node` the origin of the nodes that are built next, and returns its new inputs.
  Tensors begin(const Node& node);

  // Adds `node` with its types as they are, reading `inputs`, and returns its outputs.
  Tensors copy(const Node& node, const Tensors& inputs);
  // As `copy`, but infers the types again, since the inputs' types or the attributes have changed.
  Tensors reapply(Node node, const Tensors& inputs);

  // Later nodes read `outputs` where they read those of `node`.
  void replace(const Node& node, const Tensors& outputs);

  // Copies `node` to the new graph unchanged.
  void keep(const Node& node) { replace(node, copy(node, begin(node))); }

  // As `keep`, but moves the node and its values out of a graph that is no longer needed.
  void take(Node&& node, std::vector<Value>& values);

  Rewritten finish() { return std::move(result_); }

 private:
  Node rebound(Node node, const Tensors& inputs) const;

  const Ir& from_;
  Rewritten result_;
};

}  // namespace shardwright::internal
