// Small whole numbers multiply exactly, so these matmuls must equal plain loops' bit for bit.
#include "kernels/cpu/small_matmul.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <vector>

namespace shardwright::internal {
namespace {

void check_matmul(MatmulSize size, bool by_columns, bool accumulate) {
  // Odd, so that rows start at every alignment, and longer than any row.
  constexpr int64_t kPitch = 521;
  std::mt19937 random(size.m + size.n + size.k);
  const auto numbers = [&](int64_t rows) {
    std::vector<float> values(rows * kPitch);
    for (float& value : values) value = static_cast<float>(random() % 9) - 4;
    return values;
  };
  std::vector<float> left = numbers(by_columns ? size.k : size.m);
  std::vector<float> right = numbers(size.k);
  std::vector<float> actual = numbers(size.m + 1);
  std::vector<float> expected = actual;
  const Matrix<float> stored{left.data(), kPitch};
  const Matrix<float> a = by_columns ? stored.transposed() : stored;
  for (int64_t i = 0; i < size.m; ++i) {
    for (int64_t j = 0; j < size.n; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < size.k; ++k) sum += *a.from(i, k).data * right[k * kPitch + j];
      const int64_t at = i * kPitch + j;
      expected[at] = sum / 2 + (accumulate ? expected[at] : 0);
      if (!accumulate) actual[at] = std::numeric_limits<float>::quiet_NaN();
    }
  }
  multiply_in_registers(size, a, {right.data(), kPitch}, {actual.data(), kPitch}, accumulate, 0.5F);
  EXPECT_TRUE(actual == expected) << size.m << " x " << size.n << " x " << size.k;
}

TEST(SmallMatmul, MatchesLoopsAtEveryEdgeOfATileAndAPanel) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "this processor has no AVX2";
#endif
  for (int64_t m = 1; m <= 15; ++m) {
    for (const int64_t n : {5, 16, 37}) {
      for (const int64_t k : {1, 32, 256, 515}) {
        for (const int form : {0, 1, 2, 3}) check_matmul({m, n, k}, form % 2 == 1, form >= 2);
      }
    }
  }
}

}  // namespace
}  // namespace shardwright::internal
