// Each template, on both back ends, against the reference evaluator.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "kernels/generate.h"
#include "tests/kernels/generated_cases.h"
#include "tests/kernels/generated_harness.h"

namespace shardwright::internal::codegen {
namespace {

constexpr DType kHalf = DType::kBFloat16;
constexpr DType kDouble = DType::kFloat64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Case {
  Call (*make)(Matrix);
  Matrix matrix;
  std::string cpu;
  std::string cuda = cpu;
};

void check(const std::vector<Case>& cases) {
  std::vector<Call> calls;
  for (const Case& each : cases) calls.push_back(each.make(each.matrix));
  const std::vector<std::shared_ptr<Kernel>> kernels = compile(calls);
  for (size_t k = 0; k < cases.size(); ++k) {
    SCOPED_TRACE(fmt::format("case {}", k));
    EXPECT_EQ(templates_of(calls[k], DeviceKind::kCpu), cases[k].cpu);
    EXPECT_EQ(templates_of(calls[k], DeviceKind::kCuda), cases[k].cuda);
    expect_correct(calls[k], *kernels[k], Buffers(calls[k]),
                   cases[k].matrix.dtype == kDouble ? 1e-13 : 5e-6);
  }
}

TEST(Templates, Pointwise) {
  check({{bias_gelu, {37, 520}, "pointwise"},
         {bias_gelu, {9, 24, kHalf}, "pointwise"},
         {bias_gelu, {2, 16411, kDouble}, "pointwise"},
         {bias_gelu, {1, 1}, "pointwise"},
         {adamw, {131, 129}, "pointwise"},
         {adamw, {12, 50, kHalf}, "pointwise"},
         {adamw, {3, 7, kDouble}, "pointwise"},
         {rotary, {200, 16}, "pointwise"},
         {rotary, {5, 32, kHalf}, "pointwise"},
         {embedding, {50, 24, kHalf}, "pointwise"},
         {concat, {5, 7}, "pointwise"},
         {concat, {70, 88}, "pointwise, pointwise, pointwise"}});
}

TEST(Templates, ResidentRow) {
  check({{residual_norm, {70, 256}, "resident row"},
         {residual_norm, {6, 768, kHalf}, "resident row"},
         {residual_norm, {3, 2056, kHalf}, "resident row"},
         {residual_norm, {5, 1031, kDouble}, "resident row"},
         {residual_norm, {1, 17}, "resident row"},
         {cross_entropy, {13, 250}, "resident row"},
         {sum_of_squares, {30, 33}, "resident row"}});
}

TEST(Templates, StreamingRow) {
  check({{cross_entropy, {2, 16392, kHalf}, "streaming row"},
         {cross_entropy, {2, 16411, kDouble}, "streaming row"},
         {residual_norm, {1, 16388}, "streaming row"}});
}

TEST(Templates, SplitRow) {
  check({{sum_of_squares, {257, 256}, "split row, resident row"},
         {sum_of_squares, {1, 65539, kDouble}, "split row, resident row"},
         {cross_entropy,
          {1, 65544},
          "split row, resident row, split row, resident row, pointwise, pointwise"}});
}

TEST(Templates, Column) {
  check({{column_sum, {8, 2100}, "column"},
         {column_sum, {1, 40}, "pointwise"},
         {column_sum, {300, 72, kHalf}, "split column, column"},
         {column_sum, {1100, 20, kDouble}, "split column, column", "split column, resident row"},
         {column_sum, {500, 3}, "resident row"},
         {bias_gelu_gradient, {170, 100}, "split column, column"},
         {residual_norm, {100, 4}, "column"},
         {standardize_columns, {20, 50}, "column"},
         {standardize_columns,
          {90, 200, kDouble},
          "split column, column, split column, column, pointwise"}});
}

TEST(Templates, RowAndColumn) {
  check({{norm_gradient, {150, 256}, "row and column, column"},
         {norm_gradient, {25, 768, kHalf}, "row and column, column"},
         {norm_gradient, {35, 37, kDouble}, "row and column, pointwise", "row and column, column"},
         {total_cross_entropy, {70, 250}, "row and column, resident row"},
         {total_cross_entropy, {2, 16400}, "row and column, pointwise"}});
}

TEST(Templates, Generic) {
  check({{shifted_gram, {9, 13}, "generic"}, {shifted_gram, {4, 3, kDouble}, "generic"}});
}

TEST(Templates, RowsWithInfinitiesAndNaNsMatchTheDefinition) {
  for (const int64_t columns : {200, 16400}) {
    const std::vector<Call> calls{cross_entropy({5, columns})};
    const View& logits = calls[0].inputs[0];
    Buffers start(calls[0]);
    for (int64_t j = 0; j < columns; ++j) {
      if (j != 150) start.set(logits, j, -kInfinity);
      start.set(logits, columns + j, -kInfinity);
      start.set(logits, 4 * columns + j, 1000 * start.get(logits, 4 * columns + j));
    }
    start.set(logits, 2 * columns + 77, std::nan(""));
    start.set(logits, 3 * columns + 5, kInfinity);
    expect_correct(calls[0], *compile(calls)[0], start, 1e-4);
  }
}

TEST(Templates, TheOrderOfTasksChangesNoBit) {
  const std::vector<Call> calls{norm_gradient({500, 96}), bias_gelu_gradient({300, 2100}),
                                sum_of_squares({700, 300})};
  const std::vector<std::shared_ptr<Kernel>> forward = compile(calls);
  const std::vector<std::shared_ptr<Kernel>> backward = compile(calls, true);
  for (size_t k = 0; k < calls.size(); ++k) {
    Buffers first(calls[k]);
    Buffers second = first;
    forward[k]->launch(first.operands());
    EXPECT_FALSE(first.same_bits(second));
    backward[k]->launch(second.operands());
    EXPECT_TRUE(first.same_bits(second));
  }
}

}  // namespace
}  // namespace shardwright::internal::codegen
