// The tables of library calls and of their kernels name each other by text, so these tests check
// that the names agree.
#include "kernels/library_call.h"

#include <gmock/gmock.h>

#include <set>

#include "core/op/op.h"
#include "kernels/cpu/library.h"
#include "kernels/cuda/handwritten/handwritten.h"
#include "kernels/library/skip.h"
#include "kernels/table.h"

namespace shardwright::internal {
namespace {

TEST(LibraryCalls, EachHasItsOwnNameACheckAndACpuKernel) {
  std::set<std::string_view> names;
  for (const LibraryCallEntry& entry : library_calls()) {
    SCOPED_TRACE(entry.kind.name());
    EXPECT_TRUE(names.insert(entry.kind.name()).second);
    EXPECT_TRUE(entry.has_operands != nullptr);
    EXPECT_EQ(find_entry(cpu_kernels(), entry.kind) == nullptr,
              entry.kind == CallKind::kNative || entry.kind == kSkipCall || entry.loop != nullptr);
  }
  EXPECT_THAT(names, ::testing::IsSupersetOf({"attention", "convolve", "lapack", "matmul"}));
}

TEST(LibraryCalls, EveryOpAndKernelNamesOneThatExists) {
  for (const Op& op : builtin_ops()) EXPECT_NO_THROW(entry_of(op)) << op.name;
  for (const CpuKernelEntry& kernel : cpu_kernels())
    EXPECT_NO_THROW(call_kind_named(kernel.kind.name()));
  for (const HandwrittenEntry& kernel : handwritten_kernels())
    EXPECT_NO_THROW(call_kind_named(kernel.kind.name()));
}

TEST(LibraryCalls, TheirNodesAreListedInTheirLibraries) {
  EXPECT_EQ(listing_of(builtin_op("Dense"))->library, "blas");
  EXPECT_EQ(listing_of(builtin_op("Tanh")), nullptr);
  std::vector<std::string> nodes;
  for (const LibraryNode& node : find_library("dnn").nodes) nodes.push_back(node.name);
  EXPECT_THAT(nodes, ::testing::IsSupersetOf({"attention", "convolution"}));
}

TEST(LibraryCalls, TheProbeFollowsTheTargetsCapabilities) {
  const LibraryCallEntry& entry = *entry_of(builtin_op("Attention"));
  const std::vector<TensorType> inputs(3, {DType::kBFloat16, {1, 16, 2, 256}});
  const GpuFacts ampere{.architecture = 80};
  const auto is_fused = [&](const Target& target) {
    return entry.is_enabled(target) && entry.listing.why_not(inputs, {}, target).empty();
  };
  EXPECT_TRUE(is_fused(make_target(DeviceKind::kCpu)));
  EXPECT_TRUE(is_fused(make_target(DeviceKind::kCuda)));
  EXPECT_FALSE(is_fused(make_target(DeviceKind::kCuda, ampere)));
  EXPECT_TRUE(is_fused(make_target(DeviceKind::kCuda, ampere, {.training = false})));
  EXPECT_FALSE(is_fused({.attention = {.takes_every_form = false, .largest_head = 64}}));
  EXPECT_FALSE(is_fused({.fused_attention = false}));
}

}  // namespace
}  // namespace shardwright::internal
