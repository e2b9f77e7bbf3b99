// Ops that write a parameter or a buffer. Each only computes the new value: the simplifier hands it
// to later readers, and a Store puts it in place when the step ends.
#include <fmt/format.h>

#include <limits>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// With no `code`, the value replaces the variable.
std::function<void(Body&)> assignment(std::optional<Code> code) {
  return [code](Body& body) {
    const DType dtype = body.dtype(0);
    if (is_float(body.dtype(1)) && !is_float(dtype)) {
      throw TypeError(fmt::format("the variable is {}, and the value {}. Convert it with astype.",
                                  to_string(dtype), to_string(body.dtype(1))));
    }
    if (code && dtype == DType::kBool) {
      throw TypeError("the variable is bool. Use Assign, or make it an integer.");
    }
    if (broadcast_shape({body.shape(0), body.shape(1)}) != body.shape(0)) {
      throw ValueError(
          fmt::format("the value has shape {}, but must broadcast to the variable's, {}",
                      to_string(body.shape(1)), to_string(body.shape(0))));
    }
    const Exprs at = body.indices(body.shape(0));
    // Loaded even if it is replaced, so that the variable is sharded as the result is.
    const Expr old = body.load(0, at);
    const Expr value = cast(body.load_broadcast(1, at), old.type());
    body.store(at, code ? binary(*code, old, value) : value, dtype);
  };
}

}  // namespace

void declare_assignments(OpList& op) {
  const auto declare = [&](const char* name, const char* function, std::optional<Code> code,
                           const std::string& does) {
    op(name)
        .inputs({"variable", "value"})
        .doc(does +
             ", and gives the new value. Nodes that are built later read that. The write lasts "
             "only in a training step, and `value` gets no gradient.")
        .function(function, "Tensor variable, Operand value")
        .traits(kWide)
        .assigns({0})
        .body(assignment(code))
        .gradient([](const Backward& b) { return b.grads; });
  };
  declare("Assign", "assign", std::nullopt, "Sets a parameter or a buffer to `value`");
  declare("AssignAdd", "assign_add", Code::kAdd, "Adds `value` to a parameter or a buffer");
  declare("AssignSub", "assign_sub", Code::kSub, "Subtracts `value` from a parameter or a buffer");

  // 1 where storing the value would change an element to one that is not finite, and otherwise 0.
  // So a running maximum may stay at the -inf that it starts from.
  op("Spoils").inputs({"variable", "value"}).body([](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const Expr old = body.load(0, at);
    const Expr value = cast(body.load(1, at), old.type());
    const auto is_number = [](Expr x) { return binary(Code::kEqual, x, x); };
    const Expr stays =
        binary(Code::kOr, binary(Code::kEqual, value, old),
               unary(Code::kNot, binary(Code::kOr, is_number(value), is_number(old))));
    const Expr is_finite = binary(Code::kLess, unary(Code::kAbs, value),
                                  like(value, std::numeric_limits<double>::infinity()));
    const Expr spoils = unary(Code::kNot, binary(Code::kOr, is_finite, stays));
    body.store(at, cast(spoils, DType::kFloat32), DType::kFloat32);
  });

  // "apply" is false in a bad step, and then nothing changes.
  op("Store").inputs({"variable", "value", "apply"}).overwrites({0}).body([](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const Expr old = body.load(0, at);
    const Expr value = body.load(1, at);
    body.store(at, select(body.load(2, {}), value, old), body.dtype(0));
  });
}

}  // namespace shardwright::internal
