#include "kernels/cpu/attention_span.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/random.h"
#include "kernels/library/attention.h"

namespace shardwright::internal {
namespace {

using simd::kQueryBlock;

constexpr int64_t kKeyChunk = 128;

// The gradient's outputs are in the order of its first inputs, and then comes the bias's.
enum AttentionSlot : uint8_t { kQuery, kKey, kValue, kResult, kLogSumExp, kIncoming };
constexpr int kBiasGradientSlot = 3;

template <typename T>
constexpr T kNothingSeen = -std::numeric_limits<T>::infinity();

template <typename T>
T dot_product(const T* a, const T* b, int64_t size) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

template <typename T>
void clear_rows(const Matrix<T>& matrix, Range rows, int64_t width) {
  if (width == matrix.row_stride) return std::fill(matrix.row(rows.begin), matrix.row(rows.end), 0);
  for (int64_t i = rows.begin; i < rows.end; ++i) std::fill_n(matrix.row(i), width, T{0});
}

}  // namespace

template <typename T>
AttentionSpan<T>::Scratch::Scratch(const Call& call, uintptr_t start) : end(start) {
  const auto take = [&](int64_t bytes) {
    const uintptr_t begin = simd::round_up(end, simd::kWidestVector);
    end = begin + bytes;
    return begin;
  };
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const int64_t pitch = simd::round_up(columns, simd::kWidestVector / sizeof(T));
    return Matrix<T>{reinterpret_cast<T*>(take(rows * pitch * sizeof(T))), pitch};
  };
  const int64_t count = call.inputs[kKey].shape[1];
  const int64_t width = call.inputs[kKey].shape[3];
  const int64_t value_width = call.inputs[kValue].shape[3];
  seen_by = reinterpret_cast<simd::QuerySet*>(take((count + 1) * sizeof(simd::QuerySet)));
  keys = matrix(count, width);
  values = matrix(count, value_width);
  queries = matrix(width, kQueryBlock);
  sums = matrix(std::max(width, value_width), kQueryBlock);
  for (Matrix<T>* chunk : {&scores, &score_gradients, &bias, &bias_gradients, &dropout})
    *chunk = matrix(kKeyChunk, kQueryBlock);
  if (call.kind != kAttentionGradCall) return;
  key_gradients = matrix(count, width);
  value_gradients = matrix(count, value_width);
  query_rows = matrix(kQueryBlock, width);
  incoming_rows = matrix(kQueryBlock, value_width);
  incoming = matrix(value_width, kQueryBlock);
}

template <typename T>
size_t AttentionSpan<T>::scratch_bytes(const Call& call) {
  return Scratch(call, 0).end + simd::kWidestVector;
}

template <typename T>
AttentionSpan<T>::AttentionSpan(const AttentionLaunch& launch, int64_t sample, int64_t key_head,
                                Range queries, std::byte* scratch)
    : launch_(launch),
      kernels_(launch.instructions.of<T>()),
      scratch_(launch.call, reinterpret_cast<uintptr_t>(scratch)),
      sample_(sample),
      key_head_(key_head),
      span_(queries),
      span_keys_(launch.mask.keys_of(sample, queries)),
      width_(launch.call.inputs[kKey].shape[3]),
      value_width_(launch.call.inputs[kValue].shape[3]) {
  const int bias = launch.spec.slot(AttentionInput::kBias, required_attention_inputs(launch.call));
  if (bias >= 0) bias_ = {launch.operands.inputs[bias], launch.call.inputs[bias].shape};
  if (launch.call.outputs.size() > kBiasGradientSlot)
    bias_gradient_ = {launch.operands.outputs[kBiasGradientSlot], launch.call.inputs[bias].shape};
  pack_keys(kKey, scratch_.keys);
  pack_keys(kValue, scratch_.values);
}

// The [position, width] matrix of one head of this sample.
template <typename T>
Matrix<T> AttentionSpan<T>::head_of(std::byte* data, const View& view, int64_t head) const {
  return {reinterpret_cast<T*>(data) + sample_ * view.strides[0] + head * view.strides[2],
          view.strides[1]};
}

template <typename T>
Matrix<T> AttentionSpan<T>::block_of_input(int slot) const {
  return head_of(launch_.operands.inputs[slot], launch_.call.inputs[slot], head_)
      .from(block_.begin);
}

template <typename T>
Matrix<T> AttentionSpan<T>::block_of_output(int slot) const {
  return head_of(launch_.operands.outputs[slot], launch_.call.outputs[slot], head_)
      .from(block_.begin);
}

// The place of the block in a dense [batch, heads, queries] tensor.
template <typename T>
int64_t AttentionSpan<T>::first_row() const {
  const Shape& shape = launch_.call.inputs[kQuery].shape;
  return (sample_ * shape[2] + head_) * shape[1] + block_.begin;
}

template <typename T>
template <typename U>
const U* AttentionSpan<T>::optional_input(AttentionInput input) const {
  const int slot = launch_.spec.slot(input, required_attention_inputs(launch_.call));
  return slot < 0 ? nullptr : reinterpret_cast<const U*>(launch_.operands.inputs[slot]);
}

// Padding becomes zeros, since even a weight of 0 would hand on a NaN in it.
template <typename T>
void AttentionSpan<T>::pack_keys(int slot, const Matrix<T>& to) const {
  const View& view = launch_.call.inputs[slot];
  const Matrix<T> from = head_of(launch_.operands.inputs[slot], view, key_head_);
  kernels_.pack(span_keys_.size(), view.shape[3], from.from(span_keys_.begin), to, 1);
  for (int64_t key = span_keys_.begin; key < span_keys_.end; ++key) {
    if (!launch_.mask.is_real(sample_, key))
      std::fill_n(from_key(to, key).data, view.shape[3], T{0});
  }
}

template <typename T>
template <typename Run>
void AttentionSpan<T>::for_each_block(Run run) {
  const int64_t group = launch_.call.inputs[kQuery].shape[2] / launch_.call.inputs[kKey].shape[2];
  for (int64_t begin = span_.begin; begin < span_.end; begin += kQueryBlock) {
    block_ = {begin, std::min(begin + kQueryBlock, span_.end)};
    block_keys_ = launch_.mask.keys_of(sample_, block_);
    columns_ = simd::round_up(block_.size(), kernels_.lanes);
    for (int64_t i = 0; i < group; ++i) {
      head_ = key_head_ * group + i;
      if (i == 0 || launch_.mask.differs_by_head())
        launch_.mask.find_seen(sample_, head_, block_, scratch_.seen_by);
      run();
    }
  }
}

// Each chunk is trimmed to its first and last seen key, and skipped if it has none.
template <typename T>
template <typename Run>
void AttentionSpan<T>::for_each_chunk(Run run) const {
  for (int64_t next = block_keys_.begin; next < block_keys_.end;) {
    Range chunk{next, std::min(simd::round_up(next + 1, kKeyChunk), block_keys_.end)};
    next = chunk.end;
    while (chunk.begin < chunk.end && scratch_.seen_by[chunk.begin] == 0) ++chunk.begin;
    while (chunk.begin < chunk.end && scratch_.seen_by[chunk.end - 1] == 0) --chunk.end;
    if (chunk.begin < chunk.end) run(chunk);
  }
}

// The columns past a short block's last query are zeros.
template <typename T>
void AttentionSpan<T>::transpose_block(const Matrix<T>& from, int64_t width, const Matrix<T>& to,
                                       T scale) const {
  if (block_.size() < kQueryBlock) clear_rows(to, {0, width}, kQueryBlock);
  kernels_.transpose(block_.size(), width, from, to, scale);
}

template <typename T>
simd::ScoreBlock<T> AttentionSpan<T>::scores_of(Range chunk) const {
  kernels_.multiply({chunk.size(), columns_, width_}, from_key(scratch_.keys, chunk.begin),
                    scratch_.queries, {}, scratch_.scores);
  if (bias_.data != nullptr) {
    transpose_block(bias_.of(sample_, head_).from(block_.begin, chunk.begin), chunk.size(),
                    scratch_.bias, 1);
  }
  return {.scores = scratch_.scores.data,
          .keys = chunk.size(),
          .queries = columns_,
          .seen_by = scratch_.seen_by + chunk.begin,
          .softcap = static_cast<T>(launch_.spec.softcap),
          .bias = bias_.data == nullptr ? nullptr : scratch_.bias.data};
}

template <typename T>
const T* AttentionSpan<T>::dropout_of(Range chunk) const {
  const double p = launch_.spec.dropout_p;
  if (p == 0) return nullptr;
  const auto* seed = optional_input<uint64_t>(AttentionInput::kDropoutSeed);
  const auto* rows = optional_input<uint64_t>(AttentionInput::kDropoutRows) + first_row();
  simd::DropoutStream stream{.key = seed[0], .step = seed[1], .threshold = dropout_threshold(p)};
  for (int64_t i = 0; i < block_.size(); ++i)
    stream.first_element[i] = rows[i] * launch_.call.inputs[kKey].shape[1];
  kernels_.dropout_factors(stream, chunk.begin, chunk.size(), p < 1 ? 1 / (1 - p) : 0,
                           scratch_.dropout.data);
  return scratch_.dropout.data;
}

// A sink is a key that every query has already met.
template <typename T>
simd::SoftmaxState<T> AttentionSpan<T>::first_softmax_state() const {
  const T* sinks = optional_input<T>(AttentionInput::kSinks);
  simd::SoftmaxState<T> state;
  state.largest.fill(sinks == nullptr ? kNothingSeen<T> : sinks[head_]);
  state.total.fill(sinks == nullptr ? 0 : 1);
  return state;
}

template <typename T>
void AttentionSpan<T>::forward() {
  for_each_block([this] { forward_block(); });
}

template <typename T>
void AttentionSpan<T>::forward_block() const {
  transpose_block(block_of_input(kQuery), width_, scratch_.queries, launch_.spec.scale);
  clear_rows(scratch_.sums, {0, value_width_}, kQueryBlock);
  simd::SoftmaxState<T> state = first_softmax_state();
  for_each_chunk([&](Range chunk) {
    simd::ScoreBlock<T> block = scores_of(chunk);
    block.dropout = dropout_of(chunk);
    kernels_.softmax_step(block, state, scratch_.sums.data, value_width_);
    kernels_.multiply({value_width_, columns_, chunk.size()},
                      from_key(scratch_.values, chunk.begin).transposed(), scratch_.scores,
                      scratch_.sums, scratch_.sums);
  });

  std::array<T, kQueryBlock> inverses;
  for (int64_t i = 0; i < kQueryBlock; ++i) inverses[i] = 1 / state.total[i];
  kernels_.scale_columns(scratch_.sums.data, value_width_, inverses.data());
  const Matrix<T> result = block_of_output(0);
  kernels_.transpose(value_width_, block_.size(), scratch_.sums, result, 1);
  T* log_sum_exp = reinterpret_cast<T*>(launch_.operands.outputs[1]) + first_row();
  for (int64_t i = 0; i < block_.size(); ++i) {
    log_sum_exp[i] = state.largest[i] + std::log(state.total[i]);
    if (state.total[i] == 0) std::fill_n(result.row(i), value_width_, T{0});
  }
}

template <typename T>
void AttentionSpan<T>::backward() {
  for (const Matrix<T>& sums : {scratch_.key_gradients, scratch_.value_gradients})
    clear_rows(sums, {0, span_keys_.size()}, sums.row_stride);
  for_each_block([this] { backward_block(); });
}

template <typename T>
void AttentionSpan<T>::backward_block() const {
  const T scale = launch_.spec.scale;
  const int64_t rows = block_.size();
  const Matrix<T> result = block_of_input(kResult);
  const Matrix<T> query_gradient = block_of_output(kQuery);
  const T* log_sum_exp =
      reinterpret_cast<const T*>(launch_.operands.inputs[kLogSumExp]) + first_row();
  kernels_.pack(rows, width_, block_of_input(kQuery), scratch_.query_rows, scale);
  kernels_.pack(rows, value_width_, block_of_input(kIncoming), scratch_.incoming_rows, 1);

  simd::SoftmaxGradientState<T> state{};
  bool has_gradient = false;
  for (int64_t i = 0; i < rows; ++i) {
    T* incoming = scratch_.incoming_rows.row(i);
    if (log_sum_exp[i] == kNothingSeen<T>) {
      std::fill_n(scratch_.query_rows.row(i), width_, T{0});
      std::fill_n(incoming, value_width_, T{0});
      continue;
    }
    state.shift[i] = log_sum_exp[i];
    state.mean[i] = dot_product(incoming, result.row(i), value_width_);
    has_gradient = has_gradient || state.mean[i] != 0 ||
                   std::any_of(incoming, incoming + value_width_, [](T x) { return x != 0; });
  }
  // Queries that the loss ignores, such as padding, add nothing. A NaN in y shows in the mean.
  if (!has_gradient) return clear_rows(query_gradient, {0, rows}, width_);

  transpose_block(scratch_.query_rows, width_, scratch_.queries, 1);
  transpose_block(scratch_.incoming_rows, value_width_, scratch_.incoming, 1);
  if (bias_.data != nullptr) split_log_sum_exp(state);
  clear_rows(scratch_.sums, {0, width_}, kQueryBlock);
  for_each_chunk([&](Range chunk) { backward_chunk(chunk, state); });
  kernels_.transpose(width_, rows, scratch_.sums, query_gradient, scale);
  for (int64_t i = 0; i < rows; ++i) {
    if (log_sum_exp[i] == kNothingSeen<T>) std::fill_n(query_gradient.row(i), width_, T{0});
  }
}

// A bias such as -1e9 on all of a query's keys leaves no digits of the log-sum-exp for the log of
// the total, and the weights would not add up to 1. So where it is large, its two parts are found
// again.
template <typename T>
void AttentionSpan<T>::split_log_sum_exp(simd::SoftmaxGradientState<T>& state) const {
  const auto is_large = [](T log_sum_exp) { return std::abs(log_sum_exp) > 32; };
  if (std::none_of(state.shift.begin(), state.shift.end(), is_large)) return;
  simd::SoftmaxState<T> softmax = first_softmax_state();
  for_each_chunk([&](Range chunk) {
    kernels_.softmax_step(scores_of(chunk), softmax, scratch_.sums.data, 0);
  });
  for (int64_t i = 0; i < block_.size(); ++i) {
    if (!is_large(state.shift[i])) continue;
    state.shift[i] = softmax.largest[i];
    state.rest[i] = std::log(softmax.total[i]);
  }
}

template <typename T>
void AttentionSpan<T>::backward_chunk(Range chunk,
                                      const simd::SoftmaxGradientState<T>& state) const {
  simd::ScoreBlock<T> block = scores_of(chunk);
  block.dropout = dropout_of(chunk);
  kernels_.multiply({chunk.size(), columns_, value_width_}, from_key(scratch_.values, chunk.begin),
                    scratch_.incoming, {}, scratch_.score_gradients);
  kernels_.softmax_gradient(
      block, state, scratch_.score_gradients.data,
      bias_gradient_.data == nullptr ? nullptr : scratch_.bias_gradients.data);
  if (bias_gradient_.data != nullptr) add_bias_gradient(chunk);

  kernels_.multiply({width_, columns_, chunk.size()},
                    from_key(scratch_.keys, chunk.begin).transposed(), scratch_.score_gradients,
                    scratch_.sums, scratch_.sums);
  const auto add_product = [&](const Matrix<T>& by_key, const Matrix<T>& by_query, int64_t width,
                               const Matrix<T>& sums) {
    kernels_.multiply({chunk.size(), simd::round_up(width, kernels_.lanes), block_.size()}, by_key,
                      by_query, from_key(sums, chunk.begin), from_key(sums, chunk.begin));
  };
  add_product(scratch_.score_gradients, scratch_.query_rows, width_, scratch_.key_gradients);
  add_product(scratch_.scores, scratch_.incoming_rows, value_width_, scratch_.value_gradients);
}

// The chunk's bias has been used, so its place serves for the gradient as [query, key].
template <typename T>
void AttentionSpan<T>::add_bias_gradient(Range chunk) const {
  const Matrix<T> by_query{scratch_.bias.data, kKeyChunk};
  kernels_.transpose(chunk.size(), block_.size(), scratch_.bias_gradients, by_query, 1);
  const Matrix<T> sums = bias_gradient_.of(sample_, head_).from(block_.begin, chunk.begin);
  for (int64_t i = 0; i < block_.size(); ++i) {
    for (int64_t j = 0; j < chunk.size(); ++j) sums.row(i)[j] += by_query.row(i)[j];
  }
}

template <typename T>
void AttentionSpan<T>::add_key_gradients(bool is_first) const {
  for (const AttentionSlot slot : {kKey, kValue}) {
    const View& view = launch_.call.outputs[slot];
    const int64_t width = view.shape[3];
    const Matrix<T> sums = head_of(launch_.operands.outputs[slot], view, key_head_);
    const Matrix<T> part = slot == kKey ? scratch_.key_gradients : scratch_.value_gradients;
    if (is_first) {
      clear_rows(sums, {0, span_keys_.begin}, width);
      clear_rows(sums, {span_keys_.end, view.shape[1]}, width);
    }
    for (int64_t key = span_keys_.begin; key < span_keys_.end; ++key) {
      T* sum = sums.row(key);
      const T* term = from_key(part, key).data;
      for (int64_t i = 0; i < width; ++i) sum[i] = is_first ? term[i] : sum[i] + term[i];
    }
  }
}

template class AttentionSpan<float>;
template class AttentionSpan<double>;

}  // namespace shardwright::internal
