// Ranks whose libraries round differently, as those of unlike hosts do.
#pragma once

#include <gtest/gtest.h>

#include "core/base/array.h"
#include "parallel/plan.h"

namespace shardwright::testing {

// Trains a float64 plan for three steps on such ranks. Succeeds if all the replicas of each
// parameter, buffer and optimizer's state then have the same bits.
::testing::AssertionResult keeps_replicas_identical(const Plan& plan, const Arrays& feeds);

}  // namespace shardwright::testing
