// How attention is divided among threads. attention_span.h has the method.
//
// A task is a span of one sample's queries, for one key head. Free threads take the next task, and
// the last spans come first, since under a causal mask they are the longest.
//
// In the gradient, the spans of a key head all add to its dk and dv. Each computes its part alone,
// and then waits for its turn to add it. Spans have a fixed length, so the sums have one order
// whatever the number of threads, samples or heads.
#include "kernels/cpu/attention.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels/cpu/attention_span.h"
#include "kernels/library/attention.h"

namespace shardwright::internal {
namespace {

// With this many queries, copying a span's keys takes a few hundredths of its time.
constexpr int64_t kSpanQueries = 8 * simd::kQueryBlock;

struct AttentionTask {
  Range spans;  // They are numbered from the last.
  Range samples;
  Range key_heads;
};

template <typename T>
class CpuAttention : public Kernel {
 public:
  CpuAttention(const Call& call, CpuContext& context, const simd::InstructionSet& instructions)
      : call_(call),
        context_(context),
        instructions_(instructions),
        spec_(AttentionSpec::from(call.attrs)),
        is_gradient_(call.kind == kAttentionGradCall),
        samples_(call.inputs[0].shape[0]),
        queries_(call.inputs[0].shape[1]),
        key_heads_(call.inputs[1].shape[2]) {
    context.reserve_scratch(AttentionSpan<T>::scratch_bytes(call));
    // No forward result depends on the spans, so they may shrink until every thread has a few.
    while (!is_gradient_ && span_queries_ > simd::kQueryBlock &&
           spans() * samples_ * key_heads_ < 4 * (context.pool.threads() - 1)) {
      span_queries_ /= 2;
    }
  }

  void launch(const Operands& operands) override {
    const AttentionMask mask(call_, spec_, operands);
    const AttentionLaunch launch{call_, spec_, operands, mask, instructions_};
    if (has_bias_gradient()) {
      std::fill_n(reinterpret_cast<T*>(operands.outputs.back()),
                  element_count(call_.outputs.back().shape), T{0});
    }
    // For each sample and key head, the span whose turn it is.
    std::vector<std::atomic<int>> turns(samples_ * key_heads_);
    const std::vector<AttentionTask> tasks = make_tasks();
    context_.pool.run(std::ssize(tasks), [&](int64_t number, int thread) {
      const AttentionTask& task = tasks[number];
      for (int64_t span = task.spans.begin; span < task.spans.end; ++span) {
        for (int64_t sample = task.samples.begin; sample < task.samples.end; ++sample) {
          for (int64_t head = task.key_heads.begin; head < task.key_heads.end; ++head) {
            AttentionSpan<T> work(launch, sample, head, queries_of(span),
                                  context_.scratch[thread].data());
            is_gradient_ ? backward(work, span, turns[sample * key_heads_ + head]) : work.forward();
          }
        }
      }
    });
  }

 private:
  int64_t spans() const { return (queries_ + span_queries_ - 1) / span_queries_; }
  Range queries_of(int64_t span) const {
    const int64_t begin = (spans() - 1 - span) * span_queries_;
    return {begin, std::min(begin + span_queries_, queries_)};
  }
  bool has_bias_gradient() const { return is_gradient_ && spec_.bias_gradient; }

  // All that adds to one element of the bias's gradient is in one task.
  std::vector<AttentionTask> make_tasks() const {
    const auto step = [&](int dimension, int64_t size) {
      return has_bias_gradient() && call_.outputs.back().shape[dimension] == 1 ? size : 1;
    };
    const int64_t samples = step(0, samples_);
    const int64_t heads = step(1, key_heads_);
    const int64_t length = step(2, spans());
    std::vector<AttentionTask> tasks;
    for (int64_t span = 0; span < spans(); span += length) {
      for (int64_t sample = 0; sample < samples_; sample += samples) {
        for (int64_t head = 0; head < key_heads_; head += heads)
          tasks.push_back(
              {{span, span + length}, {sample, sample + samples}, {head, head + heads}});
      }
    }
    return tasks;
  }

  // The pool starts tasks in order, so the spans that this one waits for are already running.
  static void backward(AttentionSpan<T>& work, int64_t span, std::atomic<int>& turn) {
    work.backward();
    for (int now = turn; now != span; now = turn) turn.wait(now);
    work.add_key_gradients(/*is_first=*/span == 0);
    ++turn;
    turn.notify_all();
  }

  const Call& call_;
  CpuContext& context_;
  const simd::InstructionSet& instructions_;
  AttentionSpec spec_;
  bool is_gradient_;
  int64_t samples_;
  int64_t queries_;
  int64_t key_heads_;
  int64_t span_queries_ = kSpanQueries;
};

std::shared_ptr<Kernel> make_fastest_attention(const Call& call, CpuContext& context) {
  return make_cpu_attention(call, context, *simd::instruction_sets().front());
}

}  // namespace

std::shared_ptr<Kernel> make_cpu_attention(const Call& call, CpuContext& context,
                                           const simd::InstructionSet& instructions) {
  if (call.outputs[0].dtype == DType::kFloat64)
    return std::make_shared<CpuAttention<double>>(call, context, instructions);
  return std::make_shared<CpuAttention<float>>(call, context, instructions);
}

CpuKernelEntry cpu_attention() { return {kAttentionCall, make_fastest_attention}; }
CpuKernelEntry cpu_attention_grad() { return {kAttentionGradCall, make_fastest_attention}; }

}  // namespace shardwright::internal
