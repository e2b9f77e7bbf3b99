// The call "skip", a conditional jump. Its one input is an int64 count. Unless that is above the
// attribute "at_most", the next "launches" launches do not run. Transfers among them still do.
//
// The executor reads the count itself, so no device has a kernel for it. A pass that adds or
// removes launches must keep "launches" right, and no CUDA graph may hold one that can be skipped.
#pragma once

#include "core/device/call.h"

namespace shardwright::internal {

constexpr CallKind kSkipCall("skip");

struct Skip {
  int64_t at_most = 0;
  int64_t launches = 0;

  static Skip of(const Call& call);
  Call to_call(const View& count) const;
};

}  // namespace shardwright::internal
