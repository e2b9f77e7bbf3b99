// Stand-ins for a GPU, and running one call on any device.
#pragma once

#include <gmock/gmock.h>

#include <map>
#include <memory>

#include "core/base/array.h"
#include "core/device/device.h"

namespace shardwright::internal {

// How calls that were planned for CUDA are run. All but kGpu use host memory, and give library
// calls to the CPU's kernels, in float32 where they are in a 16-bit float.
enum class Runner : uint8_t {
  kReference,    // Generated calls by their definition.
  kInterpreter,  // Generated calls as their CUDA loop nests.
  kEmulator,     // Every call with CUDA text, as that text.
  kGpu,
};

std::unique_ptr<Device> make_device(Runner runner);

// Tests that skip where their runner is not available.
class OnRunner : public ::testing::TestWithParam<Runner> {
 protected:
  void SetUp() override;
};
std::string runner_name(const ::testing::TestParamInfo<Runner>& info);

// Flat buffers, by number.
using Contents = std::map<int, Array>;

// Floats in [low, 1), integers in [0, 200), and true.
Contents random_contents(const Call& call, double low = -1);

// The contents after one launch, in which each argument is `argument`.
Contents run_call(Runner runner, const Call& call, Contents contents, int64_t argument = 3);

// The same, for a kernel that `device` has prepared.
Contents run_kernel(Device& device, Kernel& kernel, const Call& call, Contents contents,
                    int64_t argument = 3);

// The largest difference, as a share of the largest magnitude in `expected`. Infinite for a NaN.
double relative_error(const Array& actual, const Array& expected);

// Expects the call's output buffers, gaps included, to be near the reference's.
void expect_like_reference(Runner runner, const Call& call, const Contents& start,
                           double tolerance);

}  // namespace shardwright::internal
