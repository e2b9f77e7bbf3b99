// An op with its settings and its marks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/strategy.h"
#include "core/tensor.h"

namespace shardwright {

namespace internal {
struct Marks;
struct Op;
struct PrimitiveAccess;
}  // namespace internal

// A handle: copies share their marks, and so do all the nodes that they make. Marks are read when
// planning, so they may be set before or after the primitive is applied.
class Primitive {
 public:
  // The op's name, such as "MatMul".
  const std::string& name() const;
  const std::string& instance_name() const;

  // Cuts each input as `in_strategy` says. With `out_strategy`, the outputs then take that cut.
  Primitive shard(Strategy in_strategy, Strategy out_strategy = {}) const;
  Primitive set_stage(int stage) const;
  // Computes the result again in the backward pass, with the same bits, instead of keeping it.
  Primitive recompute(bool mode = true) const;
  // Names it in plans and errors, and for Graph::primitives.
  Primitive set_prim_instance_name(std::string name) const;

  // Each adds a node to the inputs' graph.
  Tensor operator()(const Operand& x) const { return apply({x})[0]; }
  Tensor operator()(const Operand& x, const Operand& y) const { return apply({x, y})[0]; }
  Tensor operator()(const Operand& x, const Operand& y, const Operand& z) const {
    return apply({x, y, z})[0];
  }
  std::vector<Tensor> apply(const std::vector<Operand>& inputs) const;

 protected:
  explicit Primitive(std::string_view op, Attrs attrs = {});

 private:
  friend struct internal::PrimitiveAccess;

  const internal::Op* op_;
  Attrs attrs_;
  std::shared_ptr<internal::Marks> marks_;
};

namespace internal {

struct Node;

struct PrimitiveAccess {
  static Primitive make(std::string_view op, Attrs attrs = {}) {
    return Primitive(op, std::move(attrs));
  }
  // The primitive of a user's node.
  static Primitive of(Node& node);
};

}  // namespace internal
}  // namespace shardwright
