// Schedules written by hand, the nests that they print as, and the CUDA text.
#include "kernels/schedule/lower.h"

#include <gmock/gmock.h>

#include "core/base/error.h"
#include "core/expr/evaluate.h"
#include "kernels/generate.h"
#include "kernels/schedule/interpreter.h"
#include "kernels/schedule/phases.h"
#include "tests/kernels/generated_cases.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal::codegen {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

Call negation(const Shape& shape, DType type = DType::kFloat32) {
  return make_call({{type, shape}}, [&](Body& b) {
    const Exprs at = b.indices(shape);
    b.store(at, -b.load(0, at), type);
  });
}

// Lowers the call as `arrange` schedules it, and checks the result.
std::string printed(const Call& call, DeviceKind device,
                    const std::function<void(LoopSchedule&)>& arrange) {
  KernelPhase phase{"own", flatten(call), LoopSchedule(call.body.extents)};
  arrange(phase.schedule);
  const Nest nest = lower(phase, memories_of(call), device);
  Buffers got(call);
  Buffers want = got;
  interpret(nest, got.operands());
  evaluate(call, want.operands());
  got.expect_near(want, 1e-6);
  return describe(nest);
}

TEST(Lower, FusedLoopsNeedNoDivision) {
  EXPECT_EQ(printed(negation({4, 2, 8}), DeviceKind::kCpu,
                    [](LoopSchedule& s) {
                      s.fuse({0, 1, 2});
                    }),
            R"(own: 1 blocks of 1 threads
  for v1 < 64
    v2 = in0[v1]
    v3 = neg v2
    out0[v1] = v3
)");
}

TEST(Lower, AnUnevenSplitGuardsItsTail) {
  const auto split_and_swap = [](LoopSchedule& s) {
    const LoopSchedule::Relation parts = s.split(0, 2);
    s.reorder({parts.inner, parts.outer});
  };
  EXPECT_EQ(printed(negation({9}), DeviceKind::kCpu, split_and_swap), R"(own: 1 blocks of 1 threads
  for v1 < 2
    for v3 < 5
      v4 = mul v3 2
      v5 = add v1 v4
      v7 = less v5 9
      if v7
        v8 = in0[v5]
        v9 = neg v8
        out0[v5] = v9
)");
}

TEST(Lower, ThreadsMoveSixteenBytesAtOnce) {
  EXPECT_EQ(describe(lower_call(negation({4, 512}), DeviceKind::kCuda).at(0)),
            R"(pointwise: 2 blocks of 256 threads
  local2: float32[4]
  local3: float32[4]
  v0 = block
  v1 = thread
  v3 = mul v0 1024
  v5 = mul v1 4
  v6 = add v3 v5
  fetch local2 from in0[v6] by 4
  vector v7 < 4
    v8 = local2[v7]
    v9 = neg v8
    local3[v7] = v9
  flush local3 to out0[v6] by 4
)");
}

TEST(Lower, AnOffsetOrAStrideNarrowsTheAccess) {
  Call call = negation({4, 64}, DType::kBFloat16);
  EXPECT_THAT(generate_cuda(call).text, AllOf(HasSubstr("fetch<8>"), HasSubstr("flush<8>")));
  call.inputs[0].offset = 4;
  call.outputs[0].strides[0] = 65;
  EXPECT_THAT(generate_cuda(call).text, AllOf(HasSubstr("fetch<4>"), Not(HasSubstr("flush<"))));
}

TEST(Lower, AnySoundScheduleOfAReductionGivesItsValue) {
  const Call call = residual_norm({5, 70});
  const auto awkward_lanes = [](LoopSchedule& s) {
    const LoopSchedule::Relation columns = s.split(1, 9);
    const LoopSchedule::Relation rows = s.split(0, 2);
    s.unroll(rows.inner);
    s.reorder({rows.inner, rows.outer, columns.inner});
    s.rfactor(columns.inner);
  };
  const auto two_warps = [](LoopSchedule& s) { s.bind(s.split(1, 64).inner, LoopKind::kThread); };
  EXPECT_THAT(printed(call, DeviceKind::kCpu, awkward_lanes), HasSubstr("float32[9]"));
  EXPECT_THAT(printed(call, DeviceKind::kCuda, two_warps),
              AllOf(HasSubstr("shuffle"), HasSubstr("barrier")));
}

TEST(Lower, AnUnsoundScheduleIsRefused) {
  const auto expect_refused = [](const std::function<void(LoopSchedule&)>& arrange,
                                 const char* why) {
    EXPECT_THAT(
        [&] {
          printed(residual_norm({5, 70}), DeviceKind::kCuda, arrange);
        },
        ThrowsMessage<ValueError>(HasSubstr(why)));
  };
  expect_refused([](LoopSchedule& s) { s.split(0, 0); }, "not positive");
  expect_refused([](LoopSchedule& s) { s.reorder({1, 1}); }, "twice");
  expect_refused([](LoopSchedule& s) { s.unroll(s.split(0, 2).whole); }, "not a loop");
  expect_refused([](LoopSchedule& s) { s.fuse({0, 1}); }, "part of a fused loop");
  expect_refused([](LoopSchedule& s) { s.parallel(1); }, "must come first");
  expect_refused([](LoopSchedule& s) { s.vectorize(1); }, "must be factored");
  expect_refused([](LoopSchedule& s) { s.bind(1, LoopKind::kThread); }, "one warp");
}

TEST(Lower, TheInterpreterCatchesWhatAGpuWouldNot) {
  const Call call = norm_gradient({2, 512});
  const auto expect_caught = [&](const std::function<void(Nest&)>& damage, const char* fault) {
    Nest nest = lower_call(call, DeviceKind::kCuda).at(0);
    damage(nest);
    EXPECT_THAT([&] { interpret(nest, Buffers(call).operands()); },
                ThrowsMessage<Error>(HasSubstr(fault)));
  };
  const auto drop_last_barrier = [](Nest& nest) {
    const auto last =
        std::find_if(nest.statements.rbegin(), nest.statements.rend(),
                     [](const Statement& s) { return s.kind == Statement::Kind::kBarrier; });
    nest.statements.erase(std::prev(last.base()));
  };
  expect_caught(drop_last_barrier, "race on shared");
  expect_caught([](Nest& nest) { --nest.memories[0].size; }, "outside in0");
  expect_caught([](Nest& nest) { nest.memories[1].alignment = 8; }, "misaligned in in1");
  expect_caught([](Nest& nest) { --nest.threads; }, "miss a shuffle");
}

TEST(CudaText, DependsOnNoNameOrBuffer) {
  const Call call = norm_gradient({4096, 768, DType::kBFloat16});
  Call other = call;
  other.name = "*/ a node's name";
  for (View& view : other.outputs) view.buffer += 100;
  EXPECT_EQ(generate_cuda(other).text, generate_cuda(call).text);
  EXPECT_THAT(generate_cuda(call).text,
              AllOf(Not(HasSubstr("#include")), Not(HasSubstr("atomic"))));
}

TEST(CudaText, UsesSixtyFourBitsOnlyWhereAnOffsetNeedsThem) {
  const auto wide_product = ContainsRegex(R"(long long v[0-9]+ = \(long long\)v[0-9]+ \* )");
  EXPECT_THAT(generate_cuda(cross_entropy({48 * 1024, 50257})).text, wide_product);
  EXPECT_THAT(generate_cuda(cross_entropy({32 * 1024, 50257})).text, Not(wide_product));
}

TEST(CudaText, AStreamingSoftmaxReadsItsRowTwice) {
  const Nest nest =
      lower_call(cross_entropy({64, 50304, DType::kBFloat16}), DeviceKind::kCuda).at(0);
  EXPECT_EQ(std::count_if(nest.statements.begin(), nest.statements.end(),
                          [](const Statement& s) { return s.memory == 0; }),
            2);
}

}  // namespace
}  // namespace shardwright::internal::codegen
