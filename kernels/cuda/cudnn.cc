// Fused attention, through cuDNN. Its front end is slow to compile, so only this file includes it.
#include <cudnn_frontend.h>

#include <unordered_map>
#include <utility>

#include "kernels/cuda/kernels.h"
#include "kernels/tuning.h"

namespace shardwright::internal {
namespace {

namespace fe = cudnn_frontend;
using CudnnTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// Earlier releases need the output and its gradient to have the same strides.
constexpr size_t kOldestCudnn = 90501;
// Each may have to be compiled first.
constexpr int64_t kEnginesToTime = 3;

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
Options options_of(const Call& call, const CudnnTensor& last_input) {
  Options options;
  options.set_name("attention")
      .set_attn_scale(static_cast<float>(attr<double>(call.attrs, "scale")))
      .set_causal_mask(attr<bool>(call.attrs, "causal"));
  if (hides_keys(call)) options.set_bias(last_input);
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
    auto options = options_of<fe::graph::SDPA_attributes>(call, in.back());
    const auto results = graph.sdpa(in[0], in[1], in[2], options.set_generate_stats(true));
    out.assign(results.begin(), results.end());
  } else {
    auto options = options_of<fe::graph::SDPA_backward_attributes>(call, in.back());
    options.set_deterministic_algorithm(has_flag(call, "deterministic"));
    const auto results =
        graph.sdpa_backward(in[0], in[1], in[2], in[3], /*dO=*/in[5], /*stats=*/in[4], options);
    out.assign(results.begin(), results.end());
  }
  for (size_t i = 0; i < out.size(); ++i) {
    describe_tensor(out[i]->set_output(true).set_uid(++number), call.outputs[i]);
  }
}

class Attention final : public Kernel {
 public:
  Attention(Gpu& gpu, cudnnHandle_t handle, const Call& call)
      : gpu_(gpu),
        handle_(handle),
        key_(fmt::format("cuDNN {}: {}", cudnnGetVersion(), describe(call))),
        planned_bytes_(call.workspace_bytes),
        settled_(has_flag(call, "deterministic")) {
    describe_graph(graph_, call);
    check(graph_.build(handle, {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
    int64_t needed = 0;
    check(graph_.get_workspace_size(needed));
    // The plan's figure is made without a device, and an engine is free to want more.
    uses_scratch_ = needed > planned_bytes_;
    if (uses_scratch_) gpu.reserve_scratch(needed);
  }

  void launch(const Operands& operands) override { check(execute(operands, engine_)); }

  void tune(const Operands& operands) override {
    if (std::exchange(settled_, true) || uses_scratch_) return;
    const int64_t count = std::min(graph_.get_execution_plan_count(), kEnginesToTime);
    const auto best = static_cast<int64_t>(fastest_way(gpu_.name() + key_, count, [&](size_t way) {
      const auto engine = static_cast<int64_t>(way);
      bool works = builds(engine);
      const double taken = gpu_.time([&] { works = works && execute(operands, engine).is_good(); });
      return works ? std::optional(taken) : std::nullopt;
    }));
    if (builds(best)) engine_ = best;
  }

 private:
  // Whether an engine applies, within the plan's workspace.
  bool builds(int64_t engine) {
    int64_t needed = 0;
    return graph_.build_plan_at_index(engine).is_good() &&
           graph_.get_workspace_size_plan_at_index(engine, needed).is_good() &&
           needed <= planned_bytes_;
  }

  fe::error_t execute(const Operands& operands, std::optional<int64_t> engine) {
    use_gpu(gpu_.ordinal());
    int64_t number = 0;
    for (std::byte* input : operands.inputs) pointers_[++number] = input;
    for (std::byte* output : operands.outputs) pointers_[++number] = output;
    void* workspace = uses_scratch_ ? gpu_.scratch() : operands.workspace;
    return engine ? graph_.execute_plan_at_index(handle_, pointers_, workspace, *engine)
                  : graph_.execute(handle_, pointers_, workspace);
  }

  Gpu& gpu_;
  cudnnHandle_t handle_;
  std::string key_;
  int64_t planned_bytes_;
  bool settled_;
  bool uses_scratch_ = false;
  fe::graph::Graph graph_;
  std::optional<int64_t> engine_;  // None for the heuristic's.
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
    if (call.kind == CallKind::kConvolve) return prepare_convolution(gpu_, handle_.get(), call);
    return std::make_shared<Attention>(gpu_, handle_.get(), call);
  }

 private:
  Gpu& gpu_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
};

}  // namespace

std::unique_ptr<Library> open_cudnn(Gpu& gpu) { return std::make_unique<Cudnn>(gpu); }

}  // namespace shardwright::internal
