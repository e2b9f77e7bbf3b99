// Factorisations and solves, through cuSOLVER, one matrix after another.
#include <cusolverDn.h>

#include "kernels/cuda/kernels.h"
#include "kernels/library/lapack_status.h"

namespace shardwright::internal {
namespace {

void check(cusolverStatus_t status) {
  if (status != CUSOLVER_STATUS_SUCCESS)
    throw Error(fmt::format("cuSOLVER failed with status {}", static_cast<int>(status)));
}

template <typename T>
class CusolverKernel final : public Kernel {
 public:
  CusolverKernel(Gpu& gpu, cusolverDnHandle_t handle, const Call& call)
      : gpu_(gpu),
        handle_(handle),
        call_(call),
        routine_(attr<std::string>(call.attrs, "routine")),
        batch_(call.outputs[0].shape[0]),
        columns_(static_cast<int>(call.outputs[0].shape[1])),
        n_(static_cast<int>(call.outputs[0].shape[2])),
        infos_(gpu.allocate(batch_ * int64_t{sizeof(int)})) {
    if (routine_ == "potrf") {
      check(pick(cusolverDnSpotrf_bufferSize, cusolverDnDpotrf_bufferSize)(handle, kLower, n_,
                                                                           nullptr, n_, &work_));
    } else if (routine_ == "getrf") {
      check(pick(cusolverDnSgetrf_bufferSize, cusolverDnDgetrf_bufferSize)(handle, n_, n_, nullptr,
                                                                           n_, &work_));
    }
    gpu.reserve_scratch((work_ + 1) * int64_t{sizeof(T)});
    void* memory = nullptr;
    internal::check(cudaMallocHost(&memory, batch_ * sizeof(int)), "pin host memory");
    host_infos_.reset(static_cast<int*>(memory));
  }

  void launch(const Operands& operands) override {
    cudaStream_t stream = gpu_.stream();
    const size_t bytes = batch_ * columns_ * n_ * sizeof(T);
    internal::check(cudaMemcpyAsync(operands.outputs[0], operands.inputs[0], bytes,
                                    cudaMemcpyDeviceToDevice, stream),
                    "copy a matrix");
    for (int64_t k = 0; k < batch_; ++k) check(run(operands, k));
    if (routine_ == "getrs") return;
    internal::check(cudaMemcpyAsync(host_infos_.get(), infos_->data(), batch_ * sizeof(int),
                                    cudaMemcpyDeviceToHost, stream),
                    "copy from its GPU");
    gpu_.synchronize();
    for (int64_t k = 0; k < batch_; ++k) check_lapack(call_, k, host_infos_.get()[k]);
  }

 private:
  static constexpr cublasFillMode_t kLower = CUBLAS_FILL_MODE_LOWER;

  template <typename Single, typename Double>
  static auto pick(Single single, Double wide) {
    if constexpr (std::is_same_v<T, float>) {
      return single;
    } else {
      return wide;
    }
  }

  cusolverStatus_t run(const Operands& operands, int64_t k) const {
    T* result = reinterpret_cast<T*>(operands.outputs[0]) + k * columns_ * n_;
    T* work = reinterpret_cast<T*>(gpu_.scratch());
    int* info = reinterpret_cast<int*>(infos_->data()) + k;
    if (routine_ == "potrf")
      return pick(cusolverDnSpotrf, cusolverDnDpotrf)(handle_, kLower, n_, result, n_, work, work_,
                                                      info);
    int* pivots =
        reinterpret_cast<int*>((routine_ == "getrf" ? operands.outputs : operands.inputs).back()) +
        k * n_;
    if (routine_ == "getrf")
      return pick(cusolverDnSgetrf, cusolverDnDgetrf)(handle_, n_, n_, result, n_, work, pivots,
                                                      info);
    const T* lu = reinterpret_cast<const T*>(operands.inputs[1]) + k * n_ * n_;
    return pick(cusolverDnSgetrs, cusolverDnDgetrs)(handle_, CUBLAS_OP_N, n_, columns_, lu, n_,
                                                    pivots, result, n_, info);
  }

  Gpu& gpu_;
  cusolverDnHandle_t handle_;
  Call call_;
  std::string routine_;
  int64_t batch_;
  int columns_;
  int n_;
  int work_ = 0;
  std::unique_ptr<Buffer> infos_;
  Owned<int*, cudaFreeHost> host_infos_;
};

class Cusolver final : public VendorLibrary {
 public:
  explicit Cusolver(Gpu& gpu) : gpu_(gpu) {
    cudaStream_t stream = gpu.stream();
    cusolverDnHandle_t handle = nullptr;
    check(cusolverDnCreate(&handle));
    handle_.reset(handle);
    check(cusolverDnSetStream(handle, stream));
  }

  std::shared_ptr<Kernel> prepare(const Call& call) override {
    if (call.outputs[0].dtype == DType::kFloat64)
      return std::make_shared<CusolverKernel<double>>(gpu_, handle_.get(), call);
    return std::make_shared<CusolverKernel<float>>(gpu_, handle_.get(), call);
  }

 private:
  Gpu& gpu_;
  Owned<cusolverDnHandle_t, cusolverDnDestroy> handle_;
};

}  // namespace

VendorLibrary* shardwright_open_cusolver(Gpu& gpu) { return new Cusolver(gpu); }

}  // namespace shardwright::internal
