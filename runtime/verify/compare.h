// Comparing a plan with one device.
#pragma once

#include "runtime/exec/local_job.h"
#include "runtime/verify/verify.h"

namespace shardwright::internal {

// As `verify`, on devices of the caller's choice.
Verification compare_with_one_device(const Plan& plan, const Arrays& feeds, int steps,
                                     const DeviceFactory& make_device,
                                     const std::function<void()>& poll = {});

}  // namespace shardwright::internal
