// The families of built-in ops, in the order in which the reference page lists them.
#include "core/ops/families.h"

namespace shardwright::internal {

void declare_sources(OpList& op);
void declare_arithmetic(OpList& op);
void declare_comparisons(OpList& op);
void declare_math(OpList& op);
void declare_choices(OpList& op);
void declare_activations(OpList& op);
void declare_reductions(OpList& op);
void declare_statistics(OpList& op);
void declare_shapes(OpList& op);
void declare_repeats(OpList& op);
void declare_slices(OpList& op);
void declare_padding(OpList& op);
void declare_joins(OpList& op);
void declare_lookups(OpList& op);
void declare_scatters(OpList& op);
void declare_products(OpList& op);
void declare_einsum(OpList& op);
void declare_convolutions(OpList& op);
void declare_pooling(OpList& op);
void declare_resizing(OpList& op);
void declare_attention(OpList& op);
void declare_attention_spellings(OpList& op);
void declare_rotary(OpList& op);
void declare_experts(OpList& op);
void declare_norms(OpList& op);
void declare_losses(OpList& op);
void declare_assignments(OpList& op);
void declare_updates(OpList& op);
void declare_linalg(OpList& op);
void declare_custom(OpList& op);
void declare_imported(OpList& op);

const std::vector<Op>& builtin_ops() {
  static const std::vector<Op> ops = [] {
    const std::vector<std::pair<void (*)(OpList&), std::string_view>> families = {
        {declare_sources, "Sources"},
        {declare_arithmetic, "Arithmetic"},
        {declare_comparisons, "Comparisons and logic"},
        {declare_math, "Math"},
        {declare_choices, "Choices and casts"},
        {declare_activations, "Activations"},
        {declare_reductions, "Reductions"},
        {declare_statistics, "Reductions"},
        {declare_shapes, "Shapes"},
        {declare_repeats, "Shapes"},
        {declare_slices, "Slices and padding"},
        {declare_padding, "Slices and padding"},
        {declare_joins, "Joining and splitting"},
        {declare_lookups, "Look-ups"},
        {declare_scatters, "Look-ups"},
        {declare_products, "Matrix multiplication"},
        {declare_einsum, "Matrix multiplication"},
        {declare_convolutions, "Convolution, pooling and resizing"},
        {declare_pooling, "Convolution, pooling and resizing"},
        {declare_resizing, "Convolution, pooling and resizing"},
        {declare_linalg, "Linear algebra"},
        {declare_attention, "Attention"},
        {declare_attention_spellings, "Attention"},
        {declare_rotary, "Attention"},
        {declare_experts, "Top-k and experts"},
        {declare_norms, "Softmax, norms and dropout"},
        {declare_losses, "Losses"},
        {declare_assignments, "Assignments"},
        {declare_updates, "Updates"},
        {declare_custom, "Custom"},
        {declare_imported, "Custom"},
    };
    std::vector<Op> all;
    for (const auto& [declare, heading] : families) {
      OpList op{all, heading};
      declare(op);
    }
    return all;
  }();
  return ops;
}

}  // namespace shardwright::internal
