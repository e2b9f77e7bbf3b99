// Turns a user's combining function into a reduction.
#pragma once

#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

// Folds `values` with no need of a true identity. If `identities` are given, the result is
// `combine(identities, total)`, or `identities` for no elements. Otherwise it is the total, and
// there must be elements.
Exprs fold_from(const Combine& combine, const std::optional<Exprs>& identities, Exprs values,
                const Axes& axes);

// `folding` with every float a float64.
Folding widened(const Folding& folding);

}  // namespace shardwright::internal::te
