// Each thread owns some rows of the table and scans all the ids, so every sum is in their order.
#include <cmath>
#include <limits>

#include "kernels/cpu/library.h"

namespace shardwright::internal {
namespace {

template <typename T>
class ScatterAdd : public Kernel {
 public:
  ScatterAdd(const Call& call, CpuContext& context)
      : call_(call),
        pool_(context.pool),
        accumulate_(has_flag(call, "accumulate")),
        largest_(has_flag(call, "largest")),
        count_(call.inputs[0].shape[0]),
        height_(call.outputs[0].shape[0]),
        width_(call.outputs[0].shape[1]),
        tasks_(context.threads_for((count_ + height_) * width_)) {}

  void launch(const Operands& operands) override {
    pool_.run(tasks_, [&](int64_t task, int) { fill(operands, part_of(height_, tasks_, task)); });
  }

 private:
  void fill(const Operands& operands, Range own) const {
    T* table = reinterpret_cast<T*>(operands.outputs[0]);
    const T none = largest_ ? -std::numeric_limits<T>::infinity() : 0;
    if (!accumulate_) std::fill(table + own.begin * width_, table + own.end * width_, none);
    const int64_t first = operands.arguments.empty() ? 0 : operands.arguments[0];
    const bool wide_ids = call_.inputs[0].dtype == DType::kInt64;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t id = wide_ids ? reinterpret_cast<const int64_t*>(operands.inputs[0])[i]
                                  : reinterpret_cast<const int32_t*>(operands.inputs[0])[i];
      if (id >= first + own.begin && id < first + own.end) {
        add_row(operands.inputs[1], i, table + (id - first) * width_);
      }
    }
  }

  void add_row(const std::byte* rows, int64_t i, T* sum) const {
    if (largest_) {
      const T* row = reinterpret_cast<const T*>(rows) + i * width_;
      for (int64_t j = 0; j < width_; ++j)
        sum[j] = std::isnan(row[j]) ? row[j] : std::max(sum[j], row[j]);
    } else if (call_.inputs[1].dtype == DType::kBFloat16) {
      const uint16_t* row = reinterpret_cast<const uint16_t*>(rows) + i * width_;
      for (int64_t j = 0; j < width_; ++j) sum[j] += from_bfloat16(row[j]);
    } else {
      const T* row = reinterpret_cast<const T*>(rows) + i * width_;
      for (int64_t j = 0; j < width_; ++j) sum[j] += row[j];
    }
  }

  const Call& call_;
  ThreadPool& pool_;
  bool accumulate_;
  bool largest_;
  int64_t count_;
  int64_t height_;
  int64_t width_;
  int64_t tasks_;
};

}  // namespace

CpuKernelEntry cpu_scatter_add() {
  return {CallKind("scatter_add"), make_float_kernel<ScatterAdd>};
}

}  // namespace shardwright::internal
