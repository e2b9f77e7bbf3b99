// The part of attention between its matmuls. Each lane has a query of its own, so a softmax over
// the keys runs down a block's rows, and never adds up the lanes of a vector.
#pragma once

#include "kernels/cpu/simd/vectors.h"

namespace shardwright::internal::simd {

template <typename Isa, typename T>
class SoftmaxLoops {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;
  static constexpr int64_t kLanes = V::kLanes;

 public:
  static void softmax_step(const ScoreBlock<T>& block, SoftmaxState<T>& state, T* sums,
                           int64_t rows) {
    for (int64_t query = 0; query < block.queries; query += kLanes) {
      const Vector before = V::load(state.largest.data() + query);
      const Vector largest = is_plain(block) ? finish_scores<true>(block, query, before)
                                             : finish_scores<false>(block, query, before);
      // A query that has seen nothing yet gets weights of 0, and not of exp(-inf + inf).
      const Vector shift = largest == -V::kInfinity ? Vector{} : largest;
      const Vector rescale = V::exp(before - shift);
      const Vector total = exponentiate(block, query, shift);
      V::store(state.largest.data() + query, largest);
      V::store(state.total.data() + query, V::load(state.total.data() + query) * rescale + total);
      scale_column(sums + query, rows, rescale);
    }
  }

  static void scale_columns(T* block, int64_t rows, const T* factors) {
    for (int64_t query = 0; query < kQueryBlock; query += kLanes)
      scale_column(block + query, rows, V::load(factors + query));
  }

  static void softmax_gradient(const ScoreBlock<T>& block, const SoftmaxGradientState<T>& state,
                               T* gradient, T* bias_gradient) {
    for (int64_t query = 0; query < block.queries; query += kLanes) {
      if (is_plain(block) && block.dropout == nullptr) {
        differentiate<true>(block, query, state, gradient, bias_gradient);
      } else {
        differentiate<false>(block, query, state, gradient, bias_gradient);
      }
    }
  }

 private:
  static bool is_plain(const ScoreBlock<T>& block) {
    return block.softcap == 0 && block.bias == nullptr;
  }

  // The bits of a `QuerySet` that belong to a vector: all together, and each in its own lane.
  struct QueryBits {
    explicit QueryBits(int64_t query) : all(((QuerySet{1} << kLanes) - 1) << query) {
      for (int lane = 0; lane < kLanes; ++lane) each[lane] = QuerySet{1} << lane;
      each <<= query;
    }
    bool all_in(QuerySet set) const { return (set & all) == all; }
    [[gnu::always_inline]] Vector select(QuerySet set, Vector inside, Vector outside) const {
      return (each & set) != 0 ? inside : outside;
    }

    QuerySet all;
    Integers each = {};
  };

  static void scale_column(T* column, int64_t rows, Vector factor) {
    for (int64_t i = 0; i < rows; ++i, column += kQueryBlock)
      V::store(column, V::load(column) * factor);
  }

  // Applies the soft cap, the bias and the mask, and returns the largest score so far. A hidden
  // score is replaced and not added to, so that a NaN in it goes no further. The block is a copy
  // here and below, so that the compiler knows that no store changes it.
  template <bool kPlain>
  static Vector finish_scores(const ScoreBlock<T> block, int64_t query, Vector largest) {
    const QueryBits bits(query);
    // Even and odd keys have a maximum each, so that a comparison need not wait for the last one.
    Vector other = largest;
    for (int64_t key = 0, at = query; key < block.keys; ++key, at += kQueryBlock) {
      Vector score = V::load(block.scores + at);
      if (!kPlain && block.softcap != 0)
        score = block.softcap * V::tanh(score * (1 / block.softcap));
      if (!kPlain && block.bias != nullptr) score += V::load(block.bias + at);
      if (!kPlain || !bits.all_in(block.seen_by[key])) {
        score = bits.select(block.seen_by[key], score, V::splat(-V::kInfinity));
        V::store(block.scores + at, score);
      }
      const Vector larger = score > other ? score : other;
      other = largest;
      largest = larger;
    }
    return largest > other ? largest : other;
  }

  // Returns the sum of the weights before dropout.
  static Vector exponentiate(const ScoreBlock<T> block, int64_t query, Vector shift) {
    Vector total = {};
    for (int64_t key = 0, at = query; key < block.keys; ++key, at += kQueryBlock) {
      Vector weight = V::exp(V::load(block.scores + at) - shift);
      total += weight;
      if (block.dropout != nullptr) weight *= V::load(block.dropout + at);
      V::store(block.scores + at, weight);
    }
    return total;
  }

  template <bool kPlain>
  static void differentiate(const ScoreBlock<T> block, int64_t query,
                            const SoftmaxGradientState<T>& state, T* gradient, T* bias_gradient) {
    const QueryBits bits(query);
    const Vector shift = V::load(state.shift.data() + query);
    const Vector rest = V::load(state.rest.data() + query);
    const Vector mean = V::load(state.mean.data() + query);
    for (int64_t key = 0, at = query; key < block.keys; ++key, at += kQueryBlock) {
      Vector score = V::load(block.scores + at);
      Vector cap_slope = V::splat(1);
      if (!kPlain && block.softcap != 0) {
        const Vector capped = V::tanh(score * (1 / block.softcap));
        score = block.softcap * capped;
        cap_slope -= capped * capped;
      }
      if (!kPlain && block.bias != nullptr) score += V::load(block.bias + at);
      // Only a bias makes `rest` other than 0.
      Vector weight = V::exp(kPlain ? score - shift : score - shift - rest);
      const Vector kept =
          !kPlain && block.dropout != nullptr ? V::load(block.dropout + at) : V::splat(1);
      Vector of_score = weight * (V::load(gradient + at) * kept - mean);
      Vector of_product = of_score * cap_slope;
      if (const QuerySet seen_by = block.seen_by[key]; !bits.all_in(seen_by)) {
        weight = bits.select(seen_by, weight, Vector{});
        of_score = bits.select(seen_by, of_score, Vector{});
        of_product = bits.select(seen_by, of_product, Vector{});
      }
      V::store(block.scores + at, weight * kept);
      V::store(gradient + at, of_product);
      if (!kPlain && bias_gradient != nullptr) V::store(bias_gradient + at, of_score);
    }
  }
};

}  // namespace shardwright::internal::simd
