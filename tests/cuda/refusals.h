// Making cuBLASLt and cuDNN refuse calls, which only their stand-ins can be told to do.
#pragma once

#include <cstdlib>

#include "tests/cuda/harness.h"
#include "tests/kernels/scoped_variable.h"

namespace shardwright::internal {

// For a fixture's SetUp. It skips the test unless that runs under `with-fake-gpus`.
inline void skip_unless_fake() {
  if (std::getenv("FAKE_GPUS") == nullptr) GTEST_SKIP() << "no fake GPU";
}

class OnFakeGpu : public OnRunner {
 protected:
  void SetUp() override { skip_unless_fake(); }
};

// While it lives, the libraries find no way to run what it lists.
class Refusals {
 public:
  explicit Refusals(const char* list) : variable_("FAKE_GPU_REFUSE", list) {}

 private:
  ScopedVariable variable_;
};

}  // namespace shardwright::internal
