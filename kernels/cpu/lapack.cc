// Factorisations and solves, by LAPACKE. Threads share out the matrices of a batch.
#include <lapacke.h>

#include <cstring>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/library.h"
#include "kernels/library/lapack_status.h"

namespace shardwright::internal {
namespace {

template <typename T>
class Lapack : public Kernel {
 public:
  Lapack(const Call& call, CpuContext& context)
      : call_(call),
        context_(context),
        routine_(attr<std::string>(call.attrs, "routine")),
        columns_(static_cast<int>(call.outputs[0].shape[1])),
        n_(static_cast<int>(call.outputs[0].shape[2])),
        infos_(call.outputs[0].shape[0]) {
    for (std::vector<std::byte>& scratch : context.scratch)
      scratch.resize(std::max(scratch.size(), sizeof(T) * kBlock * n_));
  }

  void launch(const Operands& operands) override {
    const int64_t batch = std::ssize(infos_);
    const int64_t parts = std::min(batch, context_.threads_for(batch * n_ * n_ * columns_));
    context_.pool.run(parts, [&](int64_t part, int thread) {
      keep_blas_on_this_thread();
      const Range own = part_of(batch, parts, part);
      for (int64_t k = own.begin; k < own.end; ++k)
        infos_[k] = run(operands, k, context_.scratch[thread].data());
    });
    for (int64_t k = 0; k < batch; ++k) check_lapack(call_, k, infos_[k]);
  }

 private:
  static constexpr int kBlock = 64;
  static constexpr int kOrder = LAPACK_COL_MAJOR;

  template <typename Single, typename Double>
  static auto pick(Single single, Double wide) {
    if constexpr (std::is_same_v<T, float>) {
      return single;
    } else {
      return wide;
    }
  }

  int run(const Operands& operands, int64_t k, std::byte* scratch) const {
    const int64_t size = int64_t{columns_} * n_;
    T* result = reinterpret_cast<T*>(operands.outputs[0]) + k * size;
    std::memcpy(result, reinterpret_cast<const T*>(operands.inputs[0]) + k * size,
                size * sizeof(T));
    if (routine_ == "potrf")
      return pick(LAPACKE_spotrf_work, LAPACKE_dpotrf_work)(kOrder, 'L', n_, result, n_);
    int* pivots =
        reinterpret_cast<int*>((routine_ == "getrf" ? operands.outputs : operands.inputs).back()) +
        k * n_;
    if (routine_ == "getrf")
      return pick(LAPACKE_sgetrf_work, LAPACKE_dgetrf_work)(kOrder, n_, n_, result, n_, pivots);
    if (routine_ == "getri") {
      return pick(LAPACKE_sgetri_work, LAPACKE_dgetri_work)(
          kOrder, n_, result, n_, pivots, reinterpret_cast<T*>(scratch), kBlock * n_);
    }
    const T* lu = reinterpret_cast<const T*>(operands.inputs[1]) + k * n_ * n_;
    return pick(LAPACKE_sgetrs_work, LAPACKE_dgetrs_work)(kOrder, 'N', n_, columns_, lu, n_, pivots,
                                                          result, n_);
  }

  const Call& call_;
  CpuContext& context_;
  std::string routine_;
  int columns_;
  int n_;
  std::vector<int> infos_;
};

}  // namespace

CpuKernelEntry cpu_lapack() { return {CallKind("lapack"), make_float_kernel<Lapack>}; }

}  // namespace shardwright::internal
