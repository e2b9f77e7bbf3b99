// What a vector loop does for all its lanes at once: drawing random words, and moving padded rows.
#include <gmock/gmock.h>

#include "kernels/schedule/phases.h"
#include "tests/kernels/generated_cases.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal::codegen {
namespace {

void expect_all_correct(const std::vector<Call>& calls, double tolerance) {
  const std::vector<std::shared_ptr<Kernel>> kernels = compile(calls);
  for (size_t k = 0; k < calls.size(); ++k) {
    SCOPED_TRACE(k);
    expect_correct(calls[k], *kernels[k], Buffers(calls[k]), tolerance);
  }
}

// The shards start at row 3 and column 4, so an odd width gives rows of every alignment.
TEST(Packs, LanesShareCallsOfPhiloxWhereverAShardStarts) {
  std::vector<Call> calls;
  for (const bool counts : {false, true}) {
    calls.push_back(dropout_shard({5, 64, DType::kBFloat16}, 128, counts));
    calls.push_back(dropout_shard({5, 40}, 131, counts));
    calls.push_back(with_padded_rows(dropout_shard({5, 301}, 1001, counts)));
  }
  expect_all_correct(calls, 0);
  for (const Call& call : calls) {
    for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
      const std::string text = describe(lower_call(call, device).at(0));
      EXPECT_THAT(text, ::testing::HasSubstr("draw"));
      // A last pack of one element has no loop, and so calls Philox for itself.
      if (call.body.extents[1] % 4 == 0) {
        EXPECT_THAT(text, ::testing::Not(::testing::HasSubstr("random_word")));
      }
    }
  }
}

TEST(Packs, PaddedRowsOfOddLengthMoveSixteenBytesAtATime) {
  std::vector<Call> calls;
  for (const auto make : {bias_gelu, bias_gelu_gradient, residual_norm, norm_gradient,
                          cross_entropy, column_sum, sum_of_squares}) {
    calls.push_back(with_padded_rows(make({35, 263})));
  }
  calls.push_back(with_padded_rows(cross_entropy({2, 16411})));
  expect_all_correct(calls, 5e-6);
  for (const Call& call : calls)
    EXPECT_THAT(describe(lower_call(call, DeviceKind::kCuda).at(0)), ::testing::HasSubstr("by 4"));
}

}  // namespace
}  // namespace shardwright::internal::codegen
