// The families of built-in ops, in the order in which the reference page lists them.
#include "core/ops/families.h"

namespace shardwright::internal {

void declare_sources(OpList& op);
void declare_arithmetic(OpList& op);
void declare_activations(OpList& op);
void declare_reductions(OpList& op);
void declare_shapes(OpList& op);
void declare_slices(OpList& op);
void declare_products(OpList& op);
void declare_lookups(OpList& op);
void declare_layers(OpList& op);
void declare_attention(OpList& op);
void declare_assignments(OpList& op);
void declare_updates(OpList& op);

const std::vector<Op>& builtin_ops() {
  static const std::vector<Op> ops = [] {
    std::vector<Op> all;
    OpList op{all};
    declare_sources(op);
    declare_arithmetic(op);
    declare_activations(op);
    declare_reductions(op);
    declare_shapes(op);
    declare_slices(op);
    declare_products(op);
    declare_lookups(op);
    declare_layers(op);
    declare_attention(op);
    declare_assignments(op);
    declare_updates(op);
    return all;
  }();
  return ops;
}

}  // namespace shardwright::internal
