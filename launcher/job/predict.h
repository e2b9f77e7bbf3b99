// Any number of samples through a graph whose batch is fixed.
#pragma once

#include <functional>
#include <vector>

#include "core/base/array.h"
#include "core/graph/ir.h"

namespace shardwright::internal {

// Calls `evaluate` on each batch, and joins its results, whose first dimension must be the batch.
// The last batch is filled up with the last sample, and the results of those copies are dropped.
std::vector<Array> predict_in_batches(
    const Ir& graph, const Arrays& samples,
    const std::function<std::vector<Array>(const Arrays&)>& evaluate);

}  // namespace shardwright::internal
