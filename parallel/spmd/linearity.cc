#include "parallel/spmd/linearity.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/promotion.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

// By how much a node may magnify the terms of a sum. Only terms that are already this close to the
// largest float can then overflow where their sum would not. The range of float16 has no such room.
double largest_gain(DType dtype) { return dtype == DType::kFloat16 ? 1 : 65536; }

// Bounds on the magnitude of every element of a tensor that is not NaN.
struct Magnitudes {
  double least = 0;
  double most = std::numeric_limits<double>::infinity();
};

double number_of(const Node& node, const char* name) { return real_of(node.attrs.at(name)); }

// Looks back through views, and through casts that change no value by more than rounding.
Magnitudes magnitudes_of(const Ir& ir, int value) {
  while (ir.type(value).dtype != DType::kBool) {
    const Node& node = ir.producer(value);
    const Op& op = *node.op;
    const DType dtype = ir.type(value).dtype;
    // The range of float16 is so small that a moderate number may become 0 or infinite in it.
    if (dtype == DType::kFloat16) return {};
    if (op.is(SourceKind::kFill) && is_float(dtype)) {
      const double number = std::abs(number_of(node, "value"));
      return {number, number};
    }
    if (op.is(Arithmetic::kMaximum) && node.inputs.size() == 1)
      return {.least = std::max(number_of(node, "other"), 0.0)};
    const bool is_view = node.op->is(kFree) && node.inputs.size() == 1;
    if (!is_view && !(op.is(kCasts) && is_float(dtype))) return {};
    value = node.inputs[0];
  }
  return {0, 1};
}

// The most by which the node multiplies the inputs in `slots`.
double gain_of(const Ir& ir, const Node& node, std::span<const int> slots) {
  const bool multiplies = node.op->is(Arithmetic::kMultiply);
  if (!multiplies && !node.op->is(Arithmetic::kDivide)) return 1;
  if (node.inputs.size() == 1) {
    const double number = std::abs(number_of(node, "other"));
    return multiplies ? number : 1 / number;
  }
  return multiplies ? magnitudes_of(ir, node.inputs[1 - slots[0]]).most
                    : 1 / magnitudes_of(ir, node.inputs[1]).least;
}

}  // namespace

bool distributes_over_sums(const Ir& ir, const Node& node, std::span<const int> slots) {
  const DType result = ir.type(node.outputs[0]).dtype;
  const bool keeps_integers = std::ranges::all_of(slots, [&](int slot) {
    const DType given = ir.type(node.inputs[slot]).dtype;
    return is_float(given) || given == result;
  });
  return keeps_integers && (!is_float(result) || gain_of(ir, node, slots) <= largest_gain(result));
}

}  // namespace shardwright::internal
