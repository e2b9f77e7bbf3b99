// From a user's combining function to a way to fold.
#pragma once

#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

// Folds `values` with no need of a true identity. With one, the result is `combine(identities,
// total)`, and `identities` over no elements. With none it is the total, and there must be
// elements.
Exprs fold_from(const Combine& combine, const std::optional<Exprs>& identities, Exprs values,
                const Axes& axes);

// `folding` with every float a float64.
Folding widened(const Folding& folding);

}  // namespace shardwright::internal::te
