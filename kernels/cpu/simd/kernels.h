// The inner loops of the CPU's attention and matmuls, on blocks that fit in the cache.
//
// They are written once, as templates over the vector width, in the other headers of this folder.
// Each source of the folder compiles them for one instruction set, and gives a table of them. The
// rest of the program is compiled for any processor, and calls through the table.
#pragma once

// These are all the standard headers that the templates need. A source includes them, through this
// file, before it names its instruction set, so that no function of theirs comes to need that set.
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/cpu/matrix.h"

namespace shardwright::internal::simd {

// The bytes of the widest vector, which are also those of a cache line.
inline constexpr int64_t kWidestVector = 64;

constexpr int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Attention's blocks have a column for each of this many queries, and their rows are dense.
inline constexpr int64_t kQueryBlock = 32;
// A bit for each query of a block.
using QuerySet = uint32_t;

// The scaled dot products of some keys (rows) with a block of queries, and what is done to them.
template <typename T>
struct ScoreBlock {
  T* scores = nullptr;
  int64_t keys = 0;
  int64_t queries = 0;
  const QuerySet* seen_by = nullptr;  // For each key.
  T softcap = 0;                      // 0 for none.
  const T* bias = nullptr;            // A block, or null.
  const T* dropout = nullptr;         // A block of the weights' factors, or null.
};

// A query's weight for a key is exp(score - largest) / total.
template <typename T>
struct alignas(kWidestVector) SoftmaxState {
  std::array<T, kQueryBlock> largest;
  std::array<T, kQueryBlock> total;
};

// A query's weight for a key is exp(score - shift - rest). The mean of the gradients of its
// weights, under those weights, is `mean`.
template <typename T>
struct alignas(kWidestVector) SoftmaxGradientState {
  std::array<T, kQueryBlock> shift;
  std::array<T, kQueryBlock> rest;
  std::array<T, kQueryBlock> mean;
};

// Dropout as core/base/random.h defines it, for a block of queries.
struct DropoutStream {
  uint64_t key = 0;
  uint64_t step = 0;
  uint32_t threshold = 0;
  // The place of each query's weight for key 0, in the whole tensor.
  std::array<uint64_t, kQueryBlock> first_element = {};
};

// Memory that will soon be needed: `rows` rows of `lines` cache lines each.
struct Prefetch {
  const std::byte* start = nullptr;
  int64_t row_bytes = 0;  // From one row to the next.
  int64_t rows = 0;
  int64_t lines = 0;
};
using Prefetches = std::array<Prefetch, 3>;

// In these functions, every matrix but `a` has contiguous rows, at any alignment.
template <typename T>
struct Kernels {
  int64_t lanes;
  // The tile of a result that `multiply` computes fastest.
  int64_t tile_rows;
  int64_t tile_columns;

  // c = a b + addend. `size.n` is a multiple of `lanes`. The addend may be c, a row with a stride
  // of 0, or null. An element's bits depend only on its row of a and its column of b.
  void (*multiply)(const MatmulSize& size, const Matrix<T>& a, const Matrix<T>& b,
                   const Matrix<T>& addend, const Matrix<T>& c);
  // The same for `tile_rows` rows of at most `tile_columns`. It spreads requests for other memory
  // over its time, since a burst of them would stall the core.
  void (*multiply_tile)(const MatmulSize& size, const Matrix<T>& a, const Matrix<T>& b,
                        const Matrix<T>& addend, const Matrix<T>& c, const Prefetches& prefetches);
  // to = scale from, with zeros after each row up to a multiple of `lanes`.
  void (*pack)(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to, T scale);
  // to = from, and nothing is written past a row's end.
  void (*unpack)(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to);
  // to[j, i] = scale from[i, j], where `from` has these rows and columns.
  void (*transpose)(int64_t rows, int64_t columns, const Matrix<T>& from, const Matrix<T>& to,
                    T scale);

  // One step of an online softmax. It turns the scores into exp(score - largest) after dropout,
  // and rescales the `rows` rows of the block `sums` from the old largest score to the new one.
  void (*softmax_step)(const ScoreBlock<T>& block, SoftmaxState<T>& state, T* sums, int64_t rows);
  // Multiplies each column of a block by its factor.
  void (*scale_columns)(T* block, int64_t rows, const T* factors);
  // Turns the scores into weights after dropout, and the block `gradient` from the gradient of
  // those into that of the dot products. It writes the block `bias_gradient` unless that is null.
  void (*softmax_gradient)(const ScoreBlock<T>& block, const SoftmaxGradientState<T>& state,
                           T* gradient, T* bias_gradient);
  // Fills a block with `kept` or 0, for `keys` keys from `first_key` on.
  void (*dropout_factors)(const DropoutStream& stream, int64_t first_key, int64_t keys, T kept,
                          T* factors);
};

struct InstructionSet {
  const char* name;
  Kernels<float> floats;
  Kernels<double> doubles;

  template <typename T>
  const Kernels<T>& of() const {
    if constexpr (std::is_same_v<T, float>) {
      return floats;
    } else {
      return doubles;
    }
  }
};

// Vectors of 16 bytes, which the compiler has for every processor.
extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

// Those that this processor has, from the fastest to `kPortable`.
const std::vector<const InstructionSet*>& instruction_sets();

}  // namespace shardwright::internal::simd
