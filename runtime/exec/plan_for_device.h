// Moves a plan to the kind of device that will run it.
#pragma once

#include "parallel/plan.h"

namespace shardwright::internal {

// Returns a plan of the same graph and marks for `device`. If none is asked for, it takes the
// device that the plan asked for, and failing that this host's. It plans again only for another
// kind of device.
Plan plan_for_device(const Plan& plan, DeviceChoice device = {});

// Plans the same graph and marks for another number of devices, as an elastic job needs. It keeps
// the layout if that still fits, and otherwise searches. It is an Error if no layout fits.
Plan plan_for_count(const Plan& plan, int devices);

// Resolves `options.device`: to the device that is named or the cluster's, or else to this host's.
PlanOptions with_device_chosen(PlanOptions options);

}  // namespace shardwright::internal
