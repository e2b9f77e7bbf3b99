// An op with its settings and its marks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/strategy.h"
#include "core/graph/tensor.h"

namespace shardwright {

namespace internal {
struct Marks;
struct Op;
struct PrimitiveAccess;
// Gives the definition of a user's op for the inputs of one node.
using Tracer = std::function<std::string(const std::vector<TensorType>&)>;
}  // namespace internal

// Given a primitive's inputs: the tensor that can stand for its result, if there is one.
using CheckElim = std::function<std::optional<Tensor>(const std::vector<Tensor>&)>;

// A handle: copies share their marks, and so do all the nodes that they make. Marks are read when
// planning, so they may be set before or after the primitive is applied.
class Primitive {
 public:
  // The op's name, such as "MatMul".
  const std::string& name() const;
  const std::string& instance_name() const;

  // Shards each input as `in_strategy` says, and reshards the outputs to any `out_strategy`.
  Primitive shard(Strategy in_strategy, Strategy out_strategy = {}) const;
  Primitive set_stage(int stage) const;
  // Activation checkpointing: the backward pass computes the result again, with the same bits.
  Primitive recompute(bool mode = true) const;
  // Chooses an expansion, such as "pure". The planner refuses one that does not apply.
  Primitive set_expansion(const std::string& name) const;
  // Names the primitive in plans and errors, and for Graph::primitives.
  Primitive set_prim_instance_name(std::string name) const;
  // Names its inputs and outputs in plans and errors.
  Primitive init_prim_io_names(std::vector<std::string> inputs,
                               std::vector<std::string> outputs) const;

  // Sets an attribute, also for the nodes that it has made, whose types must stay as they are. A
  // name that the op does not read is kept, printed and saved. Deleting brings back the default.
  Primitive add_prim_attr(const std::string& name, Attr value) const;
  Primitive del_prim_attr(const std::string& name) const;
  Attrs attrs() const;

  // The tensor that can stand for its result on `inputs`, if there is one. The planner asks, and
  // then drops the node. A subclass may answer with any earlier tensor of the result's type.
  std::optional<Tensor> check_elim(const std::vector<Tensor>& inputs) const;
  // Whether it writes a parameter or a buffer. The planner never drops, merges or recomputes such a
  // node, nor moves it across a read.
  bool update_parameter() const;

  // Its marks so far.
  const Strategy& in_strategy() const;
  const Strategy& out_strategy() const;
  std::optional<int> stage() const;

  // Each call adds a node to the inputs' graph. A number after the inputs is the setting "other".
  Tensor operator()(const Operand& x) const { return apply({x})[0]; }
  Tensor operator()(const Operand& x, const Operand& y) const { return apply({x, y})[0]; }
  Tensor operator()(const Operand& x, const Operand& y, const Operand& z) const {
    return apply({x, y, z})[0];
  }
  std::vector<Tensor> apply(const std::vector<Operand>& inputs) const;

 protected:
  explicit Primitive(std::string_view op, Attrs attrs = {});

  // A subclass calls this in its constructor. A handle's copies are plain Primitives, so a virtual
  // function would be lost.
  void override_check_elim(CheckElim function) const;

 private:
  friend struct internal::PrimitiveAccess;

  const internal::Op* op_;
  Attrs attrs_;
  std::shared_ptr<internal::Marks> marks_;
  std::shared_ptr<const internal::Tracer> tracer_;
};

namespace internal {

struct Node;

struct PrimitiveAccess {
  static Primitive make(std::string_view op, Attrs attrs = {}) {
    return Primitive(op, std::move(attrs));
  }
  static void override_check_elim(const Primitive& primitive, CheckElim function) {
    primitive.override_check_elim(std::move(function));
  }
  static Primitive traced(Primitive primitive, Tracer tracer) {
    primitive.tracer_ = std::make_shared<const Tracer>(std::move(tracer));
    return primitive;
  }
  static const Op& op(const Primitive& primitive) { return *primitive.op_; }
  // The op's own answer, whatever a subclass says.
  static std::optional<Tensor> builtin_check_elim(const Primitive& primitive,
                                                  const std::vector<Tensor>& inputs);
  // The primitive of a user's node.
  static Primitive of(Node& node);
  // A handle with the same marks, and with `attrs` laid over the attributes.
  static Primitive with_attrs(const Primitive& primitive, const Attrs& attrs);
  static const std::shared_ptr<Marks>& marks(const Primitive& primitive) {
    return primitive.marks_;
  }
};

}  // namespace internal
}  // namespace shardwright
