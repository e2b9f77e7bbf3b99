// Users' schedules and reductions, through NVRTC.
#include <gmock/gmock.h>

#include "core/graph/graph.h"
#include "kernels/cuda/compile.h"
#include "kernels/generate.h"
#include "kernels/te/function.h"
#include "kernels/te/reduction.h"
#include "parallel/planned.h"
#include "tests/files.h"

namespace shardwright {
namespace {

void expect_compiled(const std::vector<std::string>& texts) {
  constexpr int kHopper = 90;
  const auto cubins = internal::compile_cubins(texts, kHopper);
  for (const std::string& text : texts)
    EXPECT_THAT(internal::file_contents(cubins.at(text)), ::testing::HasSubstr(".text."));
}

// Each row's maximum, from a shared tile, by so many threads.
std::string row_maxima(DType dtype, int64_t threads) {
  const te::Tensor x = te::placeholder({30, 1000}, dtype);
  const te::Axis k = te::reduce_axis(1000);
  const te::Tensor y =
      te::compute({30}, [&](const te::Axes& at) { return reduce_max(x(at[0], k), {k}); });
  const te::Schedule s({y});
  const te::Tensor tile = s.cache_read(x, "shared", {y});
  const auto [step, thread] = s[y].split(k, threads);
  s[y].bind(y.axes()[0], "blockIdx.x");
  s[y].bind(thread, "threadIdx.x");
  s[tile].compute_at(s[y], y.axes()[0]);
  const auto [rest, lanes] = s[tile].split(tile.axes()[1], 4);
  s[tile].bind(s[tile].split(rest, threads).second, "threadIdx.x");
  s[tile].vectorize(lanes);
  return build(lower(s, {x, y}), DeviceKind::kCuda).source();
}

TEST(Nvrtc, CompilesUsersSchedules) {
  expect_compiled({row_maxima(DType::kBFloat16, 32), row_maxima(DType::kFloat64, 128),
                   row_maxima(DType::kInt8, 25), row_maxima(DType::kBool, 64)});
}

TEST(Nvrtc, CompilesUsersReductions) {
  const Tensor x = Graph().input("x", {600, 70000});
  std::vector<Tensor> outputs;
  for (const char* name : {"all", "prod", "nanvar"}) {
    for (const Shape& axes : {Shape{0}, Shape{1}, Shape{0, 1}})
      outputs.push_back(reduction_named(name)(x, {axes}));
  }
  const Plan made = plan(outputs, {.device = DeviceKind::kCuda});
  std::vector<std::string> texts;
  for (const internal::Call& call :
       internal::PlanAccess::get(made).data->stages[0].programs[0].calls) {
    if (call.kind == internal::CallKind::kGenerated)
      texts.push_back(internal::generate_cuda(call).text);
  }
  ASSERT_GE(texts.size(), 3);
  expect_compiled(texts);
}

}  // namespace
}  // namespace shardwright
