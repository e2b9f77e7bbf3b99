// Moves a plan to the kind of device that will run it.
#pragma once

#include "parallel/plan.h"

namespace shardwright::internal {

// The same graph and marks for `device`; or if none is asked for, for the device that the plan
// asked for; or else for this host's. It plans again only for another kind of device.
Plan plan_for_device(const Plan& plan, DeviceChoice device = {});

// The same graph and marks for another number of devices. The layout is kept where it still fits
// them, and is otherwise searched for. If there is none, that is an Error.
Plan plan_for_count(const Plan& plan, int devices);

// `options` for the device that they ask for, by name or by their cluster, or else for this host's.
PlanOptions with_device_chosen(PlanOptions options);

}  // namespace shardwright::internal
