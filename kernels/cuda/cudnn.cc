// Fused attention, through cuDNN. Its front end is slow to compile, so only this file includes it.
#include <cudnn_frontend.h>

#include <unordered_map>

#include "kernels/cuda/kernels.h"

namespace shardwright::internal {
namespace {

namespace fe = cudnn_frontend;
using CudnnTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// Earlier releases need the output and its gradient to have the same strides.
constexpr size_t kOldestCudnn = 90501;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuDNN failed: {}", cudnnGetErrorString(status)));
}

void check(fe::error_t status) {
  if (status.is_bad()) throw Error("cuDNN failed: " + status.get_message());
}

// Gives a tensor the view's type, and its shape and strides in cuDNN's order: [b, h, s, d].
void describe_tensor(fe::graph::Tensor_attributes& tensor, const View& view) {
  if (view.shape.size() == 3) {
    const Shape shape = {view.shape[0], view.shape[1], view.shape[2], 1};
    tensor.set_data_type(fe::DataType_t::FLOAT).set_dim(shape).set_stride(dense_strides(shape));
    return;
  }
  // A dimension of extent 1 may come with any stride, but cuDNN checks it like the others.
  Shape strides = view.strides;
  strides[3] = 1;
  for (int d = 2; d >= 0; --d) {
    if (view.shape[d] == 1) strides[d] = strides[d + 1] * view.shape[d + 1];
  }
  if (view.dtype != DType::kBFloat16 ||
      (view.offset | strides[0] | strides[1] | strides[2]) % 8 != 0) {
    throw Error("cuDNN's attention needs bfloat16 heads that start on multiples of 16 bytes");
  }
  tensor.set_data_type(fe::DataType_t::BFLOAT16)
      .set_dim({view.shape[0], view.shape[2], view.shape[1], view.shape[3]})
      .set_stride({strides[0], strides[2], strides[1], strides[3]});
}

template <typename Options>
Options options_of(const Call& call) {
  Options options;
  options.set_name("attention")
      .set_attn_scale(static_cast<float>(attr<double>(call.attrs, "scale")))
      .set_causal_mask(attr<bool>(call.attrs, "causal"));
  return options;
}

// cuDNN knows the operands by number, from 1: the call's inputs, then its outputs.
void describe_graph(fe::graph::Graph& graph, const Call& call) {
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  int64_t number = 0;
  std::vector<CudnnTensor> in;
  for (const View& view : call.inputs) {
    fe::graph::Tensor_attributes tensor;
    tensor.set_uid(++number);
    describe_tensor(tensor.set_name(fmt::format("input{}", number)), view);
    in.push_back(graph.tensor(tensor));
  }
  std::vector<CudnnTensor> out;
  if (call.kind == CallKind::kAttention) {
    auto options = options_of<fe::graph::SDPA_attributes>(call);
    const auto results = graph.sdpa(in[0], in[1], in[2], options.set_generate_stats(true));
    out.assign(results.begin(), results.end());
  } else {
    const auto results =
        graph.sdpa_backward(in[0], in[1], in[2], in[3], /*dO=*/in[5],
                            /*stats=*/in[4], options_of<fe::graph::SDPA_backward_attributes>(call));
    out.assign(results.begin(), results.end());
  }
  for (size_t i = 0; i < out.size(); ++i) {
    describe_tensor(out[i]->set_output(true).set_uid(++number), call.outputs[i]);
  }
}

class Attention final : public Kernel {
 public:
  Attention(Gpu& gpu, cudnnHandle_t handle, const Call& call) : gpu_(gpu), handle_(handle) {
    describe_graph(graph_, call);
    check(graph_.build(handle, {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
    int64_t needed = 0;
    check(graph_.get_workspace_size(needed));
    // The plan's figure is made without a device, and an engine is free to want more.
    uses_scratch_ = needed > call.workspace_bytes;
    if (uses_scratch_) gpu.reserve_scratch(needed);
  }

  void launch(const Operands& operands) override {
    use_gpu(gpu_.ordinal());
    int64_t number = 0;
    for (std::byte* input : operands.inputs) pointers_[++number] = input;
    for (std::byte* output : operands.outputs) pointers_[++number] = output;
    check(graph_.execute(handle_, pointers_, uses_scratch_ ? gpu_.scratch() : operands.workspace));
  }

 private:
  Gpu& gpu_;
  cudnnHandle_t handle_;
  fe::graph::Graph graph_;
  bool uses_scratch_ = false;
  std::unordered_map<int64_t, void*> pointers_;
};

class Cudnn final : public Library {
 public:
  explicit Cudnn(Gpu& gpu) : gpu_(gpu) {
    if (cudnnGetVersion() < kOldestCudnn) {
      throw Error(fmt::format("attention needs cuDNN 9.5.1 or later, not {}", cudnnGetVersion()));
    }
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle));
    handle_.reset(handle);
    check(cudnnSetStream(handle, gpu.stream()));
  }

  std::shared_ptr<Kernel> prepare(const Call& call) override {
    return std::make_shared<Attention>(gpu_, handle_.get(), call);
  }

 private:
  Gpu& gpu_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
};

}  // namespace

std::unique_ptr<Library> open_cudnn(Gpu& gpu) { return std::make_unique<Cudnn>(gpu); }

}  // namespace shardwright::internal
