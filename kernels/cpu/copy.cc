// A strided copy, as runs that are shared out among the threads.
#include <cstring>

#include "kernels/cpu/library.h"

namespace shardwright::internal {
namespace {

class CpuCopy : public Kernel {
 public:
  CpuCopy(const Call& call, CpuContext& context)
      : from_(call.inputs[0]),
        to_(call.outputs[0]),
        pool_(context.pool),
        size_(element_count(to_.shape)),
        tasks_(context.threads_for(size_)),
        outer_rank_(to_.shape.size()) {
    while (outer_rank_ > 0 && from_.strides[outer_rank_ - 1] == run_ &&
           to_.strides[outer_rank_ - 1] == run_) {
      run_ *= to_.shape[--outer_rank_];
    }
  }

  void launch(const Operands& operands) override {
    pool_.run(tasks_, [&](int64_t task, int) { copy(operands, part_of(size_, tasks_, task)); });
  }

 private:
  void copy(const Operands& operands, Range elements) const {
    const int64_t width = size_of(to_.dtype);
    for (int64_t element = elements.begin; element < elements.end;) {
      int64_t from = element % run_;
      int64_t to = from;
      const int64_t count = std::min(run_ - from, elements.end - element);
      int64_t rest = element / run_;
      for (size_t dim = outer_rank_; dim-- > 0; rest /= to_.shape[dim]) {
        from += rest % to_.shape[dim] * from_.strides[dim];
        to += rest % to_.shape[dim] * to_.strides[dim];
      }
      std::memmove(operands.outputs[0] + to * width, operands.inputs[0] + from * width,
                   count * width);
      element += count;
    }
  }

  const View& from_;
  const View& to_;
  ThreadPool& pool_;
  int64_t size_;
  int64_t tasks_;
  size_t outer_rank_;  // The dimensions after these are contiguous on both sides.
  int64_t run_ = 1;
};

}  // namespace

CpuKernelEntry cpu_copy() {
  return {CallKind::kCopy, [](const Call& call, CpuContext& context) -> std::shared_ptr<Kernel> {
            return std::make_shared<CpuCopy>(call, context);
          }};
}

}  // namespace shardwright::internal
