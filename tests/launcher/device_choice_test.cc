// A C++ program that names no kind of device gets its host's GPUs, or is refused.
#include <gmock/gmock.h>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/devices.h"
#include "launcher/job/job.h"
#include "runtime/verify/verify.h"

namespace shardwright::internal {
namespace {

TEST(HostWithAGpu, RefusesMoreWorkersThanGpusUnlessTheyAskForTheCpu) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  const int devices = cuda_device_count() + 1;
  const Tensor x = Graph().input("x", {2});
  const Arrays feeds = {{"x", Array::of<float>({2}, {1, 2})}};

  const auto refused = testing::ThrowsMessage<ValueError>(
      testing::HasSubstr("needs " + std::to_string(devices) + " GPUs"));
  EXPECT_THAT([&] { launch(plan(x + x, {.devices = devices})); }, refused);
  EXPECT_THAT([&] { forward({x + x}, feeds, devices); }, refused);

  Job job = launch(plan(x + x, {.devices = devices, .device = DeviceKind::kCpu}));
  EXPECT_THAT(job.evaluate(feeds)[0].values(), testing::ElementsAre(2, 4));
}

}  // namespace
}  // namespace shardwright::internal
