// Ops that users write as tensor expressions. docs/extending.md is their manual.
#pragma once

#include <functional>
#include <string>

#include "core/expr/te/tensor.h"
#include "core/graph/primitive.h"

namespace shardwright {

// Maps placeholders for the inputs, and the primitive's settings, to the results. It is called for
// each node when the node is made. A 16-bit float is given to it as float32.
using OpBody = std::function<te::Tensors(const te::Tensors& inputs, const Attrs& settings)>;

// A class of primitives, which shard, fuse, and are saved and sent as expressions.
class UserOp {
 public:
  // `grad` maps the inputs, then the results, then their gradients, to a gradient for each input.
  // With none, `body` is differentiated.
  UserOp(std::string name, OpBody body, OpBody grad = nullptr);

  Primitive operator()(Attrs settings = {}) const;

 private:
  std::string name_;
  OpBody body_;
  OpBody grad_;
};

inline UserOp register_op(std::string name, OpBody body, OpBody grad = nullptr) {
  return {std::move(name), std::move(body), std::move(grad)};
}

}  // namespace shardwright
