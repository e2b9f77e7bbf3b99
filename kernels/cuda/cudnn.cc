// Fused (flash) attention and convolutions, through cuDNN's graph API. Its front end is slow to
// compile, so only this file includes it.
//
// cuDNN knows a call's operands by number, from 1: the inputs, and then the outputs.
#include <cudnn_frontend.h>

#include <numeric>
#include <unordered_map>
#include <utility>

#include "core/ops/convolution_sizes.h"
#include "kernels/cuda/cudnn_sdpa.h"
#include "kernels/cuda/kernels.h"
#include "kernels/library/cudnn_attention_layout.h"
#include "kernels/tuning.h"

namespace shardwright::internal {
namespace {

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using fe::graph::Tensor_attributes;
using CudnnTensor = std::shared_ptr<Tensor_attributes>;
using CudnnTensors = std::vector<CudnnTensor>;

constexpr CallKind kConvolveCall("convolve");

// With earlier releases, the front end copies sequence lengths from a temporary for attention's
// gradient, and a CUDA graph would replay that copy from freed memory.
constexpr size_t kOldestCudnn = 91501;
// Each may have to be compiled first.
constexpr int kEnginesToTime = 3;
// No engine gains from a pointer that is a multiple of more bytes.
constexpr int64_t kWidestAccess = 16;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuDNN failed: {}", cudnnGetErrorString(status)));
}

void check_supported(fe::error_t status) {
  if (status.is_good()) return;
  const std::string why = status.get_message();
  throw Unsupported("cuDNN refuses it: " + why.substr(0, why.find('\n')));
}

std::string version_text(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

fe::DataType_t type_of(DType dtype) {
  if (dtype == DType::kInt32) return fe::DataType_t::INT32;
  if (dtype == DType::kInt64) return fe::DataType_t::INT64;
  if (dtype == DType::kFloat16) return fe::DataType_t::HALF;
  if (dtype == DType::kBFloat16) return fe::DataType_t::BFLOAT16;
  return dtype == DType::kFloat32 ? fe::DataType_t::FLOAT : fe::DataType_t::DOUBLE;
}

// The functions for attention take an SDPA graph's call; see cudnn_sdpa.h.
void describe_attention_tensor(Tensor_attributes& tensor, const View& view) {
  tensor.set_dim(view.shape).set_stride(view.strides);
}

std::optional<int64_t> optional_number(const Call& call, const std::string& name) {
  if (!call.attrs.contains(name)) return std::nullopt;
  return attr<int64_t>(call.attrs, name);
}

// What hides keys in an SDPA graph, apart from a bias.
struct SdpaMasks {
  SdpaMasks(const Call& call, const CudnnTensors& in)
      : left(optional_number(call, "left_bound")),
        right(optional_number(call, "right_bound")),
        alignment(has_flag(call, "bottom_right") ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                                 : fe::DiagonalAlignment_t::TOP_LEFT),
        queries(call.inputs[0].shape[2]),
        keys(call.inputs[1].shape[2]) {
    if (const std::optional<int64_t> place = optional_number(call, "lengths")) {
      query_lengths = in[*place];
      key_lengths = in[*place + 1];
    }
  }

  std::optional<int64_t> left;
  std::optional<int64_t> right;
  fe::DiagonalAlignment_t alignment;
  int64_t queries;
  int64_t keys;
  CudnnTensor query_lengths;
  CudnnTensor key_lengths;
};

// A soft cap is a "score modifier". The front end then adds no masks, so the modifier adds the ones
// that it would have.
template <typename Options>
void set_softcap(Options& options, float cap, const SdpaMasks& masks) {
  namespace modifiers = fe::graph::attn::score_modifiers;
  const auto softcap = std::make_shared<modifiers::Softcap>();
  options.set_score_mod([=](const std::shared_ptr<Graph>& graph, CudnnTensor score) {
    score = softcap->forward(graph, score, std::make_shared<Tensor_attributes>(cap));
    if (masks.key_lengths)
      score = modifiers::padding_mask(graph, score, masks.key_lengths, masks.query_lengths);
    return modifiers::sliding_window_mask(graph, score, masks.alignment, masks.left, masks.right,
                                          masks.queries, masks.keys, masks.query_lengths,
                                          masks.key_lengths);
  });
  if constexpr (std::is_same_v<Options, fe::graph::SDPA_backward_attributes>) {
    options.set_score_mod_bprop([=](const std::shared_ptr<Graph>& graph, const CudnnTensor& grad) {
      return softcap->backward(graph, grad, std::make_shared<Tensor_attributes>(cap));
    });
  }
}

template <typename Options>
Options attention_options(const Call& call, const CudnnTensors& in) {
  Options options;
  options.set_name("attention")
      .set_attn_scale(static_cast<float>(attr<double>(call.attrs, "scale")));
  if (const std::optional<int64_t> place = optional_number(call, "bias"))
    options.set_bias(in[*place]);
  const SdpaMasks masks(call, in);
  if (masks.key_lengths)
    options.set_seq_len_q(masks.query_lengths).set_seq_len_kv(masks.key_lengths);
  if (const double cap = attr<double>(call.attrs, "softcap"); cap > 0) {
    set_softcap(options, static_cast<float>(cap), masks);
    return options;
  }
  options.set_padding_mask(masks.key_lengths != nullptr).set_diagonal_alignment(masks.alignment);
  if (masks.left) options.set_diagonal_band_left_bound(static_cast<int>(*masks.left));
  if (masks.right) options.set_diagonal_band_right_bound(static_cast<int>(*masks.right));
  return options;
}

CudnnTensors add_sdpa(Graph& graph, const Call& call, const CudnnTensors& in) {
  if (call.kind == kAttentionCall) {
    auto options = attention_options<fe::graph::SDPA_attributes>(call, in);
    if (const std::optional<int64_t> place = optional_number(call, "sinks"))
      options.set_sink_token(in[*place]);
    const auto results = graph.sdpa(in[0], in[1], in[2], options.set_generate_stats(true));
    return {results.begin(), results.end()};
  }
  auto options = attention_options<fe::graph::SDPA_backward_attributes>(call, in);
  options.set_deterministic_algorithm(has_flag(call, "deterministic"));
  if (call.attrs.contains("offsets")) {
    options.set_max_total_seq_len_q(attr<int64_t>(call.attrs, "total_queries"))
        .set_max_total_seq_len_kv(attr<int64_t>(call.attrs, "total_keys"));
  }
  const auto results =
      graph.sdpa_backward(in[0], in[1], in[2], in[3], /*dO=*/in[5], /*stats=*/in[4], options);
  return {results.begin(), results.end()};
}

CudnnTensors add_attention_graph(Graph& graph, const Call& call, const CudnnTensors& in) {
  CudnnTensors out = add_sdpa(graph, call, in);
  const std::optional<int64_t> first = optional_number(call, "offsets");
  if (!first) return out;
  using enum AttentionLayout::RaggedTensor;
  // Of the operands of the gradient. Those of the forward pass are the first five.
  constexpr std::array kOffsets = {kQuery,  kKey,   kValue, kResult, kStatistics,
                                   kResult, kQuery, kKey,   kValue};
  CudnnTensors ragged(in.begin(), in.begin() + required_attention_inputs(call));
  ragged.insert(ragged.end(), out.begin(), out.end());
  for (size_t k = 0; k < ragged.size(); ++k) ragged[k]->set_ragged_offset(in[*first + kOffsets[k]]);
  return out;
}

// cuDNN takes two or three spatial dimensions, so a lone one gets another before it.
Shape with_two_dimensions(Shape numbers, int first_spatial, int64_t fill) {
  if (std::ssize(numbers) == first_spatial + 1)
    numbers.insert(numbers.begin() + first_spatial, fill);
  return numbers;
}

void describe_convolution_tensor(Tensor_attributes& tensor, const View& view) {
  const Shape shape = with_two_dimensions(view.shape, 2, 1);
  tensor.set_dim(shape).set_stride(channels_last_strides(shape));
}

template <typename Options>
Options convolution_options(const Convolution& sizes) {
  Options options;
  options.set_name("convolution")
      .set_padding(with_two_dimensions(sizes.padding, 0, 0))
      .set_stride(with_two_dimensions(sizes.stride, 0, 1))
      .set_dilation(with_two_dimensions(sizes.dilation, 0, 1));
  return options;
}

// cuDNN infers the number of groups from the channels of x and w.
CudnnTensors add_convolution(Graph& graph, const Call& call, const CudnnTensors& in) {
  using namespace fe::graph;
  const Convolution sizes(call);
  if (sizes.wanted == Convolution::kY)
    return {graph.conv_fprop(in[0], in[1], convolution_options<Conv_fprop_attributes>(sizes))};
  if (sizes.wanted == Convolution::kX)
    return {graph.conv_dgrad(in[0], in[1], convolution_options<Conv_dgrad_attributes>(sizes))};
  return {graph.conv_wgrad(in[1], in[0], convolution_options<Conv_wgrad_attributes>(sizes))};
}

void describe_graph(Graph& graph, const Call& call) {
  const bool convolves = call.kind == kConvolveCall;
  const DType dtype = call.inputs[0].dtype;
  const fe::DataType_t sums = type_of(dtype == DType::kFloat64 ? dtype : DType::kFloat32);
  graph.set_io_data_type(type_of(dtype))
      .set_intermediate_data_type(sums)
      .set_compute_data_type(sums);
  int64_t number = 0;
  const auto describe_tensor = [&](Tensor_attributes& tensor, const View& view) {
    ++number;
    tensor.set_uid(number)
        .set_name(fmt::format("operand{}", number))
        .set_data_type(type_of(view.dtype))
        .set_alignment(std::gcd(view.offset * size_of(view.dtype), kWidestAccess));
    (convolves ? describe_convolution_tensor : describe_attention_tensor)(tensor, view);
  };
  CudnnTensors in;
  for (const View& view : call.inputs) {
    Tensor_attributes tensor;
    describe_tensor(tensor, view);
    in.push_back(graph.tensor(tensor));
  }
  const CudnnTensors out = (convolves ? add_convolution : add_attention_graph)(graph, call, in);
  for (size_t i = 0; i < out.size(); ++i)
    describe_tensor(out[i]->set_output(true), call.outputs[i]);
}

// The front end's graphs give every convolution scale factors of type float, where one in float64
// needs them as doubles. Its older builders choose the type, so they make that operation again.
class CallGraph final : public Graph {
 public:
  fe::error_t rebuild_in_float64(cudnnHandle_t handle, const Convolution& sizes) {
    const auto options = convolution_options<fe::graph::Conv_fprop_attributes>(sizes);
    const int64_t rank = std::ssize(options.get_stride());
    const fe::ConvDesc sliding = fe::ConvDescBuilder()
                                     .setComputeType(fe::DataType_t::DOUBLE)
                                     .setMathMode(fe::ConvolutionMode_t::CROSS_CORRELATION)
                                     .setSpatialDimCount(rank)
                                     .setSpatialStride(rank, options.get_stride().data())
                                     .setPrePadding(rank, options.get_pre_padding().data())
                                     .setPostPadding(rank, options.get_post_padding().data())
                                     .setDilation(rank, options.get_dilation().data())
                                     .build();
    const auto tensor = [&](Convolution::Part part) -> const fe::Tensor& {
      return *uid_to_tensors.at(std::ranges::find(sizes.order, part) - sizes.order.begin() + 1);
    };
    // In the order of Convolution::Part.
    constexpr std::array kOperations = {
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR};
    operations = {std::make_shared<fe::Operation>(fe::OperationBuilder(kOperations[sizes.wanted])
                                                      .setxDesc(tensor(Convolution::kX))
                                                      .setwDesc(tensor(Convolution::kW))
                                                      .setyDesc(tensor(Convolution::kY))
                                                      .setcDesc(sliding)
                                                      .build())};
    return create_cudnn_operation_graph(handle);
  }
};

// Strikes out the engines that would not compute what a convolution asks for, or within its memory.
void restrict_convolution_engines(Graph& graph, const Call& call) {
  using Note = fe::NumericalNote_t;
  std::vector<Note> barred = {Note::DOWN_CONVERT_INPUTS};
  // Tensor cores would round float32 to TF32.
  if (call.inputs[0].dtype == DType::kFloat32 && !has_flag(call, "tf32"))
    barred.push_back(Note::TENSOR_CORE);
  if (has_flag(call, "deterministic")) barred.push_back(Note::NONDETERMINISTIC);
  graph.deselect_numeric_notes(barred).deselect_workspace_greater_than(call.workspace_bytes);
}

// A call as a cuDNN graph. Its engines are numbered in the order of cuDNN's preference.
class GraphKernel final : public Kernel {
 public:
  GraphKernel(Gpu& gpu, cudnnHandle_t handle, const Call& call)
      : gpu_(gpu),
        handle_(handle),
        key_(fmt::format("cuDNN {}: {}", cudnnGetVersion(), describe(call))),
        planned_bytes_(call.workspace_bytes),
        settled_(has_flag(call, "deterministic")) {
    describe_graph(graph_, call);
    check_supported(graph_.validate());
    check_supported(graph_.build_operation_graph(handle));
    const bool convolves = call.kind == kConvolveCall;
    if (convolves && call.inputs[0].dtype == DType::kFloat64)
      check_supported(graph_.rebuild_in_float64(handle, Convolution(call)));
    // Its message is pages long, with the objections of every engine.
    if (graph_.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad())
      throw Unsupported("cuDNN's heuristics find no engine for it");
    if (convolves) restrict_convolution_engines(graph_, call);
    choose_engine();
  }

  void launch(const Operands& operands) override {
    fe::error_t status = execute(operands, engine_);
    if (status.is_bad()) throw Error("cuDNN failed: " + status.get_message());
  }

  void tune(const Operands& operands) override {
    if (std::exchange(settled_, true) || uses_scratch_) return;
    int timed = 0;
    const auto time = [&](size_t variant) -> std::optional<double> {
      const auto engine = static_cast<int64_t>(variant);
      if (timed == kEnginesToTime || !fits(engine)) return std::nullopt;
      ++timed;
      bool works = true;
      const double taken = gpu_.time([&] { works = works && execute(operands, engine).is_good(); });
      return works ? std::optional(taken) : std::nullopt;
    };
    const auto best = static_cast<int64_t>(
        fastest_variant(gpu_.name() + key_, graph_.get_execution_plan_count(), time));
    if (fits(best)) engine_ = best;
  }

 private:
  // Builds an engine's execution plan, once. Returns the bytes of its workspace if it applies.
  std::optional<int64_t> build(int64_t engine) {
    if (graph_.build_plan_at_index(engine).is_bad()) return std::nullopt;
    return graph_.get_workspace_size_plan_at_index(engine);
  }

  bool fits(int64_t engine) {
    const std::optional<int64_t> needed = build(engine);
    return needed && *needed <= planned_bytes_;
  }

  // Takes the first engine that fits the plan's workspace. That figure is made without a device,
  // so if attention needs more, the engine that needs least gets memory outside the plan.
  void choose_engine() {
    std::optional<int64_t> least;
    for (int64_t engine = 0; engine < graph_.get_execution_plan_count(); ++engine) {
      const std::optional<int64_t> needed = build(engine);
      if (!needed || (least && *least <= *needed)) continue;
      least = needed;
      engine_ = engine;
      if (*least <= planned_bytes_) return;
    }
    if (!least) throw Unsupported("none of the engines that cuDNN offers for it applies");
    uses_scratch_ = true;
    gpu_.reserve_scratch(*least);
  }

  fe::error_t execute(const Operands& operands, int64_t engine) {
    use_gpu(gpu_.ordinal());
    int64_t number = 0;
    for (std::byte* input : operands.inputs) pointers_[++number] = input;
    for (std::byte* output : operands.outputs) pointers_[++number] = output;
    void* workspace = uses_scratch_ ? gpu_.scratch() : operands.workspace;
    return graph_.execute_plan_at_index(handle_, pointers_, workspace, engine);
  }

  Gpu& gpu_;
  cudnnHandle_t handle_;
  std::string key_;
  int64_t planned_bytes_;
  bool settled_;
  bool uses_scratch_ = false;
  CallGraph graph_;
  int64_t engine_ = 0;
  std::unordered_map<int64_t, void*> pointers_;
};

class Cudnn final : public VendorLibrary {
 public:
  explicit Cudnn(Gpu& gpu) : gpu_(gpu) {
    if (cudnnGetVersion() < kOldestCudnn) {
      throw Error(fmt::format("it needs cuDNN {} or later, and this process has loaded {}",
                              version_text(kOldestCudnn), version_text(cudnnGetVersion())));
    }
    use_gpu(gpu.ordinal());
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle));
    handle_.reset(handle);
    check(cudnnSetStream(handle, gpu.stream()));
  }

  std::shared_ptr<Kernel> prepare(const Call& call) override {
    use_gpu(gpu_.ordinal());
    const auto prepare_graph = [&](const Call& graph) {
      return std::make_shared<GraphKernel>(gpu_, handle_.get(), graph);
    };
    if (call.kind == kConvolveCall) return prepare_graph(call);
    return prepare_sdpa(gpu_, call, cudnnGetVersion(), prepare_graph);
  }

 private:
  Gpu& gpu_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
};

std::unique_ptr<VendorLibrary> open_cudnn(Gpu& gpu) { return std::make_unique<Cudnn>(gpu); }

}  // namespace

VendorEntry vendor_attention() { return {kAttentionCall, open_cudnn}; }
VendorEntry vendor_attention_grad() { return {kAttentionGradCall, open_cudnn}; }
VendorEntry vendor_convolution() { return {kConvolveCall, open_cudnn}; }

}  // namespace shardwright::internal
