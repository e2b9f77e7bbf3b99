// What lies behind a plan, for the tests that read it.
#pragma once

#include "parallel/planned.h"

namespace shardwright {

inline const internal::PlanData& data_of(const Plan& plan) {
  return *internal::PlanAccess::get(plan).data;
}

}  // namespace shardwright
