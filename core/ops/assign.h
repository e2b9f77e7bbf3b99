// The ops that write a parameter or a buffer. Each takes (variable, value) and gives the new value,
// which is also what nodes that are built later read. The write lasts only in a training step.
#pragma once

#include "core/graph/primitive.h"

namespace shardwright::ops {

struct Assign : Primitive {
  Assign() : Primitive("Assign") {}
};
inline Tensor assign(const Operand& variable, const Operand& value) {
  return Assign()(variable, value);
}

struct AssignAdd : Primitive {
  AssignAdd() : Primitive("AssignAdd") {}
};
inline Tensor assign_add(const Operand& variable, const Operand& value) {
  return AssignAdd()(variable, value);
}

struct AssignSub : Primitive {
  AssignSub() : Primitive("AssignSub") {}
};
inline Tensor assign_sub(const Operand& variable, const Operand& value) {
  return AssignSub()(variable, value);
}

}  // namespace shardwright::ops
