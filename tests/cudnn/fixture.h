#pragma once

#include "tests/cuda/refusals.h"
#include "tests/cudnn/acceptance.h"

namespace shardwright::internal {

// For tests under with-fake-gpus that read the stand-ins' log, or that expect the process to end.
class CudnnTest : public OnFakeGpu {
 protected:
  // A child that is only forked would lack the threads that run the streams.
  CudnnTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  StandInLog log_;
};

}  // namespace shardwright::internal
