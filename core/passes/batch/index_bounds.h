// Interval analysis of integer tensors, sample by sample. It shows that an index such as
// arange(B) * T + i % T stays among the T rows of its own sample, however that was spelled.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "core/passes/batch/batch_axis.h"

namespace shardwright::internal {

using Constants = decltype(Ir::arrays);

// Doubles hold every index exactly, and have infinities.
struct IndexInterval {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  double low = -kInfinity;
  double high = kInfinity;

  bool is_bounded() const { return low > -kInfinity && high < kInfinity; }
  bool is_point() const { return low == high; }
};

// What is known of the elements that belong to one sample.
struct IndexBounds {
  IndexInterval value = {};
  // Each element is one of these, plus a multiple of the modulus.
  IndexInterval residue = {};
  // An element may instead be this or less. It is negative, as the index of nothing is.
  double missing = -IndexInterval::kInfinity;
  // The residue, leaving out the addends that have no bounds.
  IndexInterval base = {0, 0};
  // The input whose elements are the only such addend, if there is one.
  std::string addend = {};
};

// For each sample along `axis` of the integer tensor `value`, which is first passed through
// WrapIndices if `wrap` is not 0. `constants` has the elements of the graph's constants. An
// expression of more than a thousand operations is taken to have no bounds.
std::vector<IndexBounds> bound_indices(const Ir& ir, const Constants& constants, int value,
                                       const BatchAxis& axis, int64_t modulus, int64_t wrap);

}  // namespace shardwright::internal
