// Small whole numbers multiply exactly, so these matmuls must equal plain loops' bit for bit.
#include "kernels/cpu/gemm.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <vector>

namespace shardwright::internal {
namespace {

template <typename T>
struct WholeNumbers {
  // Rows are dense, or start at every alignment, or are a multiple of 512 bytes apart.
  WholeNumbers(int64_t rows, int64_t columns, bool by_columns, std::mt19937& random) {
    if (by_columns) std::swap(rows, columns);
    const std::array<int64_t, 3> pitches = {columns, columns + 3, simd::round_up(columns, 128)};
    const int64_t pitch = pitches[random() % pitches.size()];
    values.resize(rows * pitch);
    for (T& value : values) value = static_cast<T>(random() % 9) - 4;
    matrix = by_columns ? Matrix<T>{values.data(), 1, pitch} : Matrix<T>{values.data(), pitch};
  }

  std::vector<T> values;
  Matrix<T> matrix;
};

template <typename T>
void check_gemm(MatmulSize size, std::mt19937& random) {
  const WholeNumbers<T> a(size.m, size.k, random() % 2 == 0, random);
  const WholeNumbers<T> b(size.k, size.n, random() % 2 == 0, random);
  const WholeNumbers<T> bias(1, size.n, false, random);
  // The extra row shows a stray write.
  const WholeNumbers<T> before(size.m + 1, size.n, false, random);
  const int64_t pitch = before.matrix.row_stride;
  const bool accumulate = random() % 3 == 0;
  const bool biased = !accumulate && random() % 2 == 0;

  std::vector<T> expected = before.values;
  for (int64_t i = 0; i < size.m; ++i) {
    for (int64_t j = 0; j < size.n; ++j) {
      T sum = accumulate ? expected[i * pitch + j] : biased ? bias.values[j] : 0;
      const T* left = a.matrix.row(i);
      const T* right = b.matrix.from(0, j).data;
      for (int64_t k = 0; k < size.k; ++k)
        sum += left[k * a.matrix.column_stride] * right[k * b.matrix.row_stride];
      expected[i * pitch + j] = sum;
    }
  }
  for (const simd::InstructionSet* instructions : simd::instruction_sets()) {
    std::vector<T> actual = before.values;
    const Matrix<T> c{actual.data(), pitch};
    for (int64_t i = 0; !accumulate && i < size.m; ++i)
      std::fill_n(c.row(i), size.n, std::numeric_limits<T>::quiet_NaN());
    const Matrix<T> addend = accumulate ? c : Matrix<T>{biased ? bias.matrix.data : nullptr, 0};
    gemm(instructions->of<T>(), size, a.matrix, b.matrix, addend, c);
    EXPECT_TRUE(actual == expected)
        << size.m << " x " << size.n << " x " << size.k << " with " << instructions->name;
  }
}

TEST(Gemm, MatchesLoopsAtEveryEdgeOfATileAStripAndABlock) {
  std::mt19937 random(0);
  for (const int64_t m : {1, 7, 8, 11, 18, 48, 50, 103}) {
    for (const int64_t n : {1, 16, 37, 48, 64, 277}) {
      for (const int64_t k : {1, 19, 64, 515}) {
        check_gemm<float>({m, n, k}, random);
        check_gemm<double>({m, n, k}, random);
      }
    }
  }
}

}  // namespace
}  // namespace shardwright::internal
