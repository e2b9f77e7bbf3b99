// Convolution, through cuDNN.
#include "core/convolution.h"

#include <cudnn.h>
#include <fmt/format.h>

#include <climits>
#include <utility>

#include "kernels/cuda/kernels.h"
#include "kernels/tuning.h"

namespace shardwright::internal {
namespace {

using enum Convolution::Part;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuDNN failed: {}", cudnnGetErrorString(status)));
}

cudnnDataType_t type_of(DType dtype) {
  if (dtype == DType::kFloat16) return CUDNN_DATA_HALF;
  if (dtype == DType::kBFloat16) return CUDNN_DATA_BFLOAT16;
  return dtype == DType::kFloat32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

// cuDNN takes two or three spatial dimensions, so a lone one gets another before it.
std::vector<int> widened(const Shape& numbers, int spatial_from, int fill) {
  std::vector<int> all(numbers.begin(), numbers.end());
  if (std::ssize(all) == spatial_from + 1) all.insert(all.begin() + spatial_from, fill);
  return all;
}

template <typename Handle, auto Destroy>
void create(Owned<Handle, Destroy>& owner, cudnnStatus_t (*make)(Handle*)) {
  Handle handle = nullptr;
  check(make(&handle));
  owner.reset(handle);
}

class Convolve final : public Kernel {
 public:
  Convolve(Gpu& gpu, cudnnHandle_t handle, const Call& call)
      : gpu_(gpu),
        handle_(handle),
        c_(call),
        dtype_(call.outputs[0].dtype),
        key_(fmt::format("cuDNN {}: {}", cudnnGetVersion(), describe(call))),
        workspace_bytes_(call.workspace_bytes),
        settled_(has_flag(call, "deterministic")) {
    for (const Shape& shape : c_.shapes) {
      if (element_count(shape) > INT_MAX)
        throw Error("cuDNN convolves tensors of under 2^31 elements");
    }
    describe_operands();
    if (c_.wanted == kY)
      find_engines(cudnnGetConvolutionForwardAlgorithm_v7, x_.get(), w_.get(), y_.get());
    if (c_.wanted == kX)
      find_engines(cudnnGetConvolutionBackwardDataAlgorithm_v7, w_.get(), y_.get(), x_.get());
    if (c_.wanted == kW)
      find_engines(cudnnGetConvolutionBackwardFilterAlgorithm_v7, x_.get(), y_.get(), w_.get());
    if (engines_.empty()) throw Error("cuDNN has no engine for it. Choose the expansion \"pure\".");
  }

  void launch(const Operands& operands) override { check(execute(operands, engines_[chosen_])); }

  void tune(const Operands& operands) override {
    if (std::exchange(settled_, true)) return;
    chosen_ = fastest_way(gpu_.name() + key_, engines_.size(), [&](size_t way) {
      bool works = true;
      const double taken = gpu_.time(
          [&] { works = works && execute(operands, engines_[way]) == CUDNN_STATUS_SUCCESS; });
      return works ? std::optional(taken) : std::nullopt;
    });
  }

 private:
  struct Engine {
    int algorithm;
    cudnnMathType_t math;
  };

  bool is_narrow() const { return size_of(dtype_) == 2; }

  void describe_operands() {
    for (const auto& [tensor, part] : {std::pair(&x_, kX), std::pair(&y_, kY)}) {
      const std::vector<int> shape = widened(c_.shapes[part], 2, 1);
      create(*tensor, cudnnCreateTensorDescriptor);
      check(cudnnSetTensorNdDescriptorEx(tensor->get(), CUDNN_TENSOR_NCHW, type_of(dtype_),
                                         static_cast<int>(shape.size()), shape.data()));
    }
    const std::vector<int> shape = widened(c_.shapes[kW], 2, 1);
    const auto dims = static_cast<int>(shape.size());
    create(w_, cudnnCreateFilterDescriptor);
    check(cudnnSetFilterNdDescriptor(w_.get(), type_of(dtype_), CUDNN_TENSOR_NCHW, dims,
                                     shape.data()));
    create(sliding_, cudnnCreateConvolutionDescriptor);
    check(cudnnSetConvolutionNdDescriptor(
        sliding_.get(), dims - 2, widened(c_.padding, 0, 0).data(), widened(c_.stride, 0, 1).data(),
        widened(c_.dilation, 0, 1).data(), CUDNN_CROSS_CORRELATION,
        is_narrow() ? CUDNN_DATA_FLOAT : type_of(dtype_)));
    check(cudnnSetConvolutionGroupCount(sliding_.get(), static_cast<int>(c_.groups())));
    // By default, cuDNN would round float32 to TF32.
    check(cudnnSetConvolutionMathType(sliding_.get(),
                                      is_narrow() ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH));
  }

  // Those that fit the plan's workspace, in the order of cuDNN's guess.
  template <typename A, typename B, typename C, typename Guess>
  void find_engines(cudnnStatus_t (*guess)(cudnnHandle_t, A, B, cudnnConvolutionDescriptor_t, C,
                                           int, int*, Guess*),
                    A a, B b, C c) {
    constexpr int kMostGuesses = 16;
    std::array<Guess, kMostGuesses> guesses{};
    int count = 0;
    check(guess(handle_, a, b, sliding_.get(), c, kMostGuesses, &count, guesses.data()));
    for (const Guess& one : std::span(guesses).first(count)) {
      if (one.status != CUDNN_STATUS_SUCCESS || one.memory > workspace_bytes_ ||
          (settled_ && one.determinism != CUDNN_DETERMINISTIC))
        continue;
      engines_.push_back({one.algo, is_narrow() ? one.mathType : CUDNN_FMA_MATH});
    }
  }

  cudnnStatus_t execute(const Operands& operands, const Engine& engine) {
    use_gpu(gpu_.ordinal());
    check(cudnnSetConvolutionMathType(sliding_.get(), engine.math));
    constexpr std::array<float, 2> kFloats = {0, 1};
    constexpr std::array<double, 2> kDoubles = {0, 1};
    const auto number = [&](int value) -> const void* {
      return dtype_ == DType::kFloat64 ? static_cast<const void*>(&kDoubles[value])
                                       : &kFloats[value];
    };
    const auto run = [&]<typename A, typename B, typename Algorithm, typename C>(
                         cudnnStatus_t (*convolve)(cudnnHandle_t, const void*, A, const void*, B,
                                                   const void*, cudnnConvolutionDescriptor_t,
                                                   Algorithm, void*, size_t, const void*, C, void*),
                         A a, int first, B b, C c) {
      return convolve(handle_, number(1), a, operands.inputs[first], b, operands.inputs[1 - first],
                      sliding_.get(), static_cast<Algorithm>(engine.algorithm), operands.workspace,
                      workspace_bytes_, number(0), c, operands.outputs[0]);
    };
    if (c_.wanted == kY) return run(cudnnConvolutionForward, x_.get(), 0, w_.get(), y_.get());
    if (c_.wanted == kX) return run(cudnnConvolutionBackwardData, w_.get(), 1, y_.get(), x_.get());
    return run(cudnnConvolutionBackwardFilter, x_.get(), 0, y_.get(), w_.get());
  }

  Gpu& gpu_;
  cudnnHandle_t handle_;
  Convolution c_;
  DType dtype_;
  std::string key_;
  size_t workspace_bytes_;
  bool settled_;
  Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> x_;
  Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> y_;
  Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> w_;
  Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> sliding_;
  std::vector<Engine> engines_;
  size_t chosen_ = 0;
};

}  // namespace

std::shared_ptr<Kernel> prepare_convolution(Gpu& gpu, cudnnContext* handle, const Call& call) {
  return std::make_shared<Convolve>(gpu, handle, call);
}

}  // namespace shardwright::internal
