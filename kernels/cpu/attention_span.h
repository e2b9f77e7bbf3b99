// Flash attention for a span of queries, of all the heads that share a key head, on one thread.
//
// The span's keys and values are copied together once. Its queries then go a block at a time, and
// meet the keys that any of them sees, a chunk at a time. Scores are held as [key, query], so only
// the queries are transposed, and one chunk's scores stay in the first-level cache:
//
//   forward    scores = K Q'    weights = online softmax    Y' += V' weights
//   backward   scores = K Q'    weights from the log-sum-exp
//              dweights = V dY'    dscores = weights (dweights - dy . y)
//              dV += weights dY    dK += dscores Q    dQ' += K' dscores
//
// where ' is a transpose. Blocks and chunks start at fixed multiples, so a head's results depend on
// nothing but that head's operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device/device.h"
#include "core/ops/attention_spec.h"
#include "kernels/cpu/attention_mask.h"
#include "kernels/cpu/simd/kernels.h"

namespace shardwright::internal {

// What the spans of one launch share.
struct AttentionLaunch {
  const Call& call;
  const AttentionSpec& spec;
  const Operands& operands;
  const AttentionMask& mask;
  const simd::InstructionSet& instructions;
};

template <typename T>
class AttentionSpan {
 public:
  // The scratch memory of a span, which is linear in the number of keys.
  static size_t scratch_bytes(const Call& call);

  // `queries` begins at a multiple of the block size.
  AttentionSpan(const AttentionLaunch& launch, int64_t sample, int64_t key_head, Range queries,
                std::byte* scratch);

  // Writes the span's results and log-sum-exps.
  void forward();
  // Writes the span's dq, and adds to the bias's gradient. Its part of dk and dv stays in scratch.
  void backward();
  // Adds that part to dk and dv. The first span of a key head starts them from zero.
  void add_key_gradients(bool is_first) const;

 private:
  struct Scratch {
    // Lays the arrays out from an address on, and sets `end`.
    Scratch(const Call& call, uintptr_t start);

    simd::QuerySet* seen_by;
    // These have a row for each of the span's keys.
    Matrix<T> keys, values, key_gradients, value_gradients;
    // These have a row for each query of the block.
    Matrix<T> query_rows, incoming_rows;
    // These have a column for each query of the block. `sums` becomes y or dq.
    Matrix<T> queries, incoming, sums;
    Matrix<T> scores, score_gradients, bias, bias_gradients, dropout;
    uintptr_t end;
  };

  template <typename Run>
  void for_each_block(Run run);
  template <typename Run>
  void for_each_chunk(Run run) const;

  Matrix<T> head_of(std::byte* data, const View& view, int64_t head) const;
  Matrix<T> block_of_input(int slot) const;
  Matrix<T> block_of_output(int slot) const;
  Matrix<T> from_key(const Matrix<T>& packed, int64_t key) const {
    return packed.from(key - span_keys_.begin);
  }
  int64_t first_row() const;
  template <typename U>
  const U* optional_input(AttentionInput input) const;

  void pack_keys(int slot, const Matrix<T>& to) const;
  void transpose_block(const Matrix<T>& from, int64_t width, const Matrix<T>& to, T scale) const;
  simd::ScoreBlock<T> scores_of(Range chunk) const;
  const T* dropout_of(Range chunk) const;
  simd::SoftmaxState<T> first_softmax_state() const;
  void forward_block() const;
  void backward_block() const;
  void backward_chunk(Range chunk, const simd::SoftmaxGradientState<T>& state) const;
  void split_log_sum_exp(simd::SoftmaxGradientState<T>& state) const;
  void add_bias_gradient(Range chunk) const;

  const AttentionLaunch& launch_;
  const simd::Kernels<T>& kernels_;
  Scratch scratch_;
  int64_t sample_;
  int64_t key_head_;
  Range span_;
  Range span_keys_;
  int64_t width_;
  int64_t value_width_;
  BroadcastScores<T> bias_;
  BroadcastScores<T> bias_gradient_;

  // The block that is being computed.
  int64_t head_ = 0;
  Range block_;
  Range block_keys_;
  int64_t columns_ = 0;  // Its queries, rounded up to whole vectors.
};

}  // namespace shardwright::internal
