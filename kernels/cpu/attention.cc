// Attention, a block of queries at a time. A block's scores stay in the cache and are never stored,
// and under a causal mask a block meets only the keys that one of its queries sees.
#include "kernels/library/attention.h"

#include <algorithm>
#include <limits>

#include "kernels/cpu/library.h"
#include "kernels/cpu/small_matmul.h"
#include "kernels/cpu/softmax_rows.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kBlock = 32;
// Rows of scores are padded to whole vectors.
constexpr int64_t kAttentionLanes = 16;

int64_t padded(int64_t size) {
  return (size + kAttentionLanes - 1) / kAttentionLanes * kAttentionLanes;
}

enum Input : uint8_t { kQuery, kKey, kValue, kResult, kLogSumExp, kResultGradient };

template <typename T>
class CpuAttention : public Kernel {
 public:
  CpuAttention(const Call& call, CpuContext& context)
      : call_(call),
        context_(context),
        scale_(static_cast<T>(attr<double>(call.attrs, "scale"))),
        causal_(attr<bool>(call.attrs, "causal")),
        queries_(call.inputs[kQuery].shape[1]),
        heads_(call.inputs[kQuery].shape[2]),
        width_(call.inputs[kQuery].shape[3]),
        keys_(call.inputs[kKey].shape[1]),
        key_heads_(call.inputs[kKey].shape[2]) {
    context.reserve_scratch(2 * (kBlock + width_) * pitch() * sizeof(T));
  }

  // A task of the gradient has all the heads that add to one key head's.
  void launch(const Operands& operands) override {
    const bool gradient = call_.kind == kAttentionGradCall;
    const int64_t per_sample = gradient ? key_heads_ : heads_;
    const int64_t heads_a_task = heads_ / per_sample;
    context_.pool.run(call_.inputs[kQuery].shape[0] * per_sample, [&](int64_t task, int thread) {
      T* scratch = reinterpret_cast<T*>(context_.scratch[thread].data());
      for (int64_t i = 0; i < heads_a_task; ++i) {
        const Head head{operands, task / per_sample, task % per_sample * heads_a_task + i, scratch};
        if (i == 0) transpose(head, kKey);
        if (i == 0 && gradient) transpose(head, kValue);
        gradient ? backward(head, /*first=*/i == 0) : forward(head);
      }
    });
  }

 private:
  struct Head {
    const Operands& operands;
    int64_t sample;
    int64_t number;
    T* scratch;
  };

  // Some queries, and the keys that any of them sees.
  struct Block {
    int64_t begin;
    int64_t rows;
    int64_t first_key;
    int64_t keys;
  };

  // The [position, width] matrix of this head, or of the key head that it uses.
  Matrix<T> matrix(const Head& head, std::byte* data, const View& view) const {
    const int64_t number = head.number / (heads_ / view.shape[2]);
    return {reinterpret_cast<T*>(data) + head.sample * view.strides[0] + number * view.strides[2],
            view.strides[1]};
  }
  Matrix<T> input(const Head& head, int slot) const {
    return matrix(head, head.operands.inputs[slot], call_.inputs[slot]);
  }
  Matrix<T> output(const Head& head, int slot) const {
    return matrix(head, head.operands.outputs[slot], call_.outputs[slot]);
  }
  T* log_sum_exp(const Head& head, std::byte* data) const {
    return reinterpret_cast<T*>(data) + (head.sample * heads_ + head.number) * queries_;
  }

  // Of rows in scratch memory. The extra vector keeps them out of each other's cache sets.
  int64_t pitch() const { return padded(keys_) + kAttentionLanes; }

  // Scratch memory holds two blocks, and then the keys and the values as [width, position], which
  // BLAS would otherwise repack for every block.
  Matrix<T> transposed(const Head& head, Input slot) const {
    return {head.scratch + (2 * kBlock + (slot - kKey) * width_) * pitch(), pitch()};
  }
  void transpose(const Head& head, Input slot) const {
    const Matrix<T> from = input(head, slot);
    const Matrix<T> to = transposed(head, slot);
    for (int64_t t = 0; t < keys_; ++t) {
      for (int64_t i = 0; i < width_; ++i) to.row(i)[t] = from.row(t)[i];
    }
  }

  int64_t first_key(const Head& head, int64_t query) const {
    if (!hides_keys(call_)) return 0;
    const auto* starts = reinterpret_cast<const int64_t*>(head.operands.inputs.back());
    return std::clamp<int64_t>(starts[head.sample * queries_ + query], 0, query);
  }

  Block block_at(const Head& head, int64_t begin) const {
    const int64_t end = std::min(begin + kBlock, queries_);
    int64_t first = begin;
    for (int64_t query = begin; query < end; ++query)
      first = std::min(first, first_key(head, query));
    return {begin, end - begin, first, (causal_ ? end : keys_) - first};
  }

  Matrix<T> transposed(const Head& head, Input slot, const Block& block) const {
    return {transposed(head, slot).row(0) + block.first_key, pitch()};
  }

  // Minus infinity where a key is masked, and in the padding.
  Matrix<T> scores_of(const Head& head, const Block& block) const {
    constexpr T kHidden = -std::numeric_limits<T>::infinity();
    const Matrix<T> scores{head.scratch, padded(block.keys)};
    multiply_small<T>({block.rows, block.keys, width_}, input(head, kQuery).from(block.begin),
                      transposed(head, kKey, block), scores, false, scale_);
    for (int64_t i = 0; i < block.rows; ++i) {
      const int64_t query = block.begin + i;
      std::fill_n(scores.row(i), first_key(head, query) - block.first_key, kHidden);
      std::fill(scores.row(i) + (causal_ ? query + 1 - block.first_key : keys_), scores.row(i + 1),
                kHidden);
    }
    return scores;
  }

  void forward(const Head& head) const {
    T* sums = log_sum_exp(head, head.operands.outputs[1]);
    for (int64_t begin = 0; begin < queries_; begin += kBlock) {
      const Block block = block_at(head, begin);
      const Matrix<T> weights = scores_of(head, block);
      for (int64_t i = 0; i < block.rows; ++i) {
        sums[begin + i] = softmax_row({weights.row(i), weights.row(i + 1)});
      }
      multiply_small<T>({block.rows, width_, block.keys}, weights,
                        input(head, kValue).from(block.first_key), output(head, 0).from(begin),
                        false);
    }
  }

  // Unless keys are hidden, the last block meets them all. So it goes first, and starts the keys'
  // and values' gradients.
  void backward(const Head& head, bool first) const {
    if (first && hides_keys(call_)) {
      for (const Input slot : {kKey, kValue}) {
        for (int64_t t = 0; t < keys_; ++t) std::fill_n(output(head, slot).row(t), width_, T{0});
      }
      first = false;
    }
    const T* sums = log_sum_exp(head, head.operands.inputs[kLogSumExp]);
    for (int64_t begin = (queries_ - 1) / kBlock * kBlock; begin >= 0; begin -= kBlock) {
      const Block block = block_at(head, begin);
      const Matrix<T> weights = scores_of(head, block);
      const Matrix<T> slopes{weights.row(block.rows), weights.row_stride};
      const Matrix<T> incoming = input(head, kResultGradient).from(begin);
      multiply_small<T>({block.rows, block.keys, width_}, incoming, transposed(head, kValue, block),
                        slopes, false);
      for (int64_t i = 0; i < block.rows; ++i) {
        std::fill(slopes.row(i) + block.keys, slopes.row(i + 1), T{0});
        softmax_row_gradient({weights.row(i), weights.row(i + 1)}, sums[begin + i], slopes.row(i));
      }
      const MatmulSize by_key{block.keys, width_, block.rows};
      multiply_small<T>({block.rows, width_, block.keys}, slopes,
                        input(head, kKey).from(block.first_key), output(head, kQuery).from(begin),
                        false, scale_);
      multiply_small<T>(by_key, slopes.transposed(), input(head, kQuery).from(begin),
                        output(head, kKey).from(block.first_key), !first, scale_);
      multiply_small<T>(by_key, weights.transposed(), incoming,
                        output(head, kValue).from(block.first_key), !first);
      first = false;
    }
  }

  const Call& call_;
  CpuContext& context_;
  T scale_;
  bool causal_;
  int64_t queries_;
  int64_t heads_;
  int64_t width_;
  int64_t keys_;
  int64_t key_heads_;
};

}  // namespace

CpuKernelEntry cpu_attention() { return {kAttentionCall, make_float_kernel<CpuAttention>}; }
CpuKernelEntry cpu_attention_grad() {
  return {kAttentionGradCall, make_float_kernel<CpuAttention>};
}

}  // namespace shardwright::internal
