#include "kernels/cuda/cudnn_sdpa.h"

#include <algorithm>

#include "kernels/library/cudnn_attention_layout.h"

namespace shardwright::internal {
namespace {

// Before this release, Hopper's ragged gradient reads workspace that it has not written, if there
// are gaps between the sequences.
constexpr size_t kCudnnThatClearsItsWorkspace = 91800;

// In an SDPA graph, a view's buffer is the number of the call's operand that it lies in, with the
// inputs first, or else this.
constexpr int kInWorkspace = -1;

View with_shape(View view, const Shape& shape) {
  view.shape = shape;
  view.strides = dense_strides(shape);
  return view;
}

// Describes a call to cuDNN.
class SdpaGraph {
 public:
  SdpaGraph(const Call& call, const AttentionLayout& layout)
      : layout_(layout), graph_{.kind = call.kind} {
    graph_.attrs = {{"scale", layout.spec.scale},
                    {"softcap", layout.spec.softcap},
                    {"deterministic", has_flag(call, "deterministic")}};
    graph_.workspace_bytes = call.workspace_bytes - layout.table_bytes;
    for (int k = 0; k < required_attention_inputs(call); ++k)
      graph_.inputs.push_back(required_operand(call.inputs[k], k));
    int number = static_cast<int>(call.inputs.size());
    for (const View& view : call.outputs)
      graph_.outputs.push_back(required_operand(view, number++));
    // The gradient needs no sinks, since the result and the log-sum-exp allow for them.
    if (const int slot = attention_slot(call, AttentionInput::kSinks);
        slot >= 0 && !layout.is_gradient) {
      View sinks = with_shape(call.inputs[slot], {1, layout.heads, 1, 1});
      sinks.buffer = slot;
      add_inputs("sinks", {sinks});
    }
    if (layout.masking == Masking::kBand)
      set_band(cudnn_band(layout.spec, layout.queries, layout.keys).value_or(CudnnBand{}));
    if (layout.masking == Masking::kRagged) add_ragged_sequences();
    if (layout.masking == Masking::kBias) add_bias();
  }

  const Call& call() const { return graph_; }

 private:
  View table(const std::string& name) const {
    View view = layout_.tables.at(name);
    view.buffer = kInWorkspace;
    return view;
  }

  // Each row of a table, as a tensor with a number for each of `count` sequences.
  std::vector<View> rows_of(const std::string& name, int64_t count) const {
    const View whole = table(name);
    std::vector<View> rows(whole.shape[0], with_shape(whole, {count, 1, 1, 1}));
    for (int64_t row = 0; row < whole.shape[0]; ++row) rows[row].offset += row * whole.strides[0];
    return rows;
  }

  void add_inputs(const std::string& name, const std::vector<View>& views) {
    graph_.attrs[name] = static_cast<int64_t>(graph_.inputs.size());
    graph_.inputs.insert(graph_.inputs.end(), views.begin(), views.end());
  }

  View required_operand(View view, int number) const {
    view.buffer = number;
    return view.shape.size() == 3 ? statistics(view) : heads(view);
  }

  View statistics(const View& lse) const {
    const Shape shape = {layout_.sequences(), layout_.heads, layout_.queries, 1};
    if (layout_.masking == Masking::kBand) return with_shape(lse, shape);
    View view = with_shape(table("STATISTICS"), shape);
    if (layout_.masking == Masking::kRagged) view.strides = {view.strides[0], 1, layout_.heads, 1};
    return view;
  }

  View heads(View view) const {
    // A dimension of extent 1 may come with any stride, but cuDNN checks it like the others.
    const Shape shape = view.shape;
    view.strides[3] = 1;
    for (int d = 2; d >= 0; --d) {
      if (shape[d] == 1) view.strides[d] = view.strides[d + 1] * shape[d + 1];
    }
    const Shape strides = view.strides;
    if (view.dtype != DType::kBFloat16 ||
        (view.offset | strides[0] | strides[1] | strides[2]) % 8 != 0) {
      throw Unsupported(
          "cuDNN's attention needs bfloat16 heads that start on multiples of 16 bytes");
    }
    view.shape = {layout_.sequences(), shape[2], shape[1], shape[3]};
    view.strides = {strides[0], strides[2], strides[1], 1};
    return view;
  }

  void set_band(const CudnnBand& band) {
    if (band.left) graph_.attrs["left_bound"] = *band.left;
    if (band.right) graph_.attrs["right_bound"] = *band.right;
    graph_.attrs["bottom_right"] = band.from_bottom_right;
  }

  void add_ragged_sequences() {
    const KeyBand& band = layout_.band;
    CudnnBand bounds;
    if (band.has_lowest) bounds.left = 1 - band.lowest;
    if (band.has_lowest || band.has_highest) bounds.right = band.highest;
    set_band(bounds);
    add_inputs("lengths", rows_of("LENGTHS", layout_.sequences()));
    add_inputs("offsets", rows_of("OFFSETS", layout_.sequences() + 1));
    graph_.attrs["total_queries"] = layout_.total_queries;
    graph_.attrs["total_keys"] = layout_.total_keys;
  }

  void add_bias() {
    add_inputs("bias", {table("DENSE_BIAS")});
    // The bias hides what the band does, but a causal bound also lets cuDNN skip tiles.
    if (layout_.band.has_highest && layout_.band.highest == 0) set_band({.right = 0});
    // Without a padding mask, the gradient gives the missing keys of a last tile a score of 0,
    // whose weight overflows if the log-sum-exp is below -88.
    if (layout_.keys % 128 != 0) add_inputs("lengths", rows_of("LENGTHS", layout_.batch));
  }

  const AttentionLayout& layout_;
  Call graph_;
};

class SdpaKernel final : public Kernel {
 public:
  SdpaKernel(Gpu& gpu, const Call& call, size_t cudnn_version, const PrepareSdpa& prepare_graph)
      : gpu_(gpu) {
    const AttentionLayout layout(call, masking_of(call));
    table_bytes_ = layout.table_bytes;
    if (table_bytes_ > call.workspace_bytes)
      throw Unsupported("its workspace has no room for the tables that cuDNN reads");
    if (layout.masking == Masking::kRagged && !has_ragged_strides(call))
      throw Unsupported("cuDNN's ragged attention needs the tokens one after another");
    graph_ = SdpaGraph(call, layout).call();
    cudnn_ = prepare_graph(graph_);
    of_graph_.inputs.resize(graph_.inputs.size());
    of_graph_.outputs.resize(graph_.outputs.size());
    if (layout.masking == Masking::kBand) return;
    clears_workspace_ = layout.masking == Masking::kRagged && layout.is_gradient &&
                        cudnn_version < kCudnnThatClearsItsWorkspace;
    Call before = call;
    before.name = "attention's own kernels";
    Call after = before;
    before.attrs["part"] = std::string("before");
    after.attrs["part"] = std::string("after");
    const auto parts = prepare_compiled(gpu, std::array<const Call*, 2>{&before, &after});
    before_ = parts[0];
    after_ = parts[1];
  }

  void launch(const Operands& operands) override {
    locate(operands);
    if (before_) before_->launch(operands);
    if (clears_workspace_) {
      check(cudaMemsetAsync(of_graph_.workspace, 0, graph_.workspace_bytes, gpu_.stream()),
            "clear attention's workspace");
    }
    cudnn_->launch(of_graph_);
    if (after_) after_->launch(operands);
  }

  // The time that masked attention takes on made-up masks says nothing, so it keeps the engine that
  // cuDNN prefers.
  void tune(const Operands& operands) override {
    if (before_) return;
    locate(operands);
    cudnn_->tune(of_graph_);
  }

 private:
  void locate(const Operands& operands) {
    const auto address = [&](const View& view) {
      if (view.buffer == kInWorkspace)
        return operands.workspace + view.offset * size_of(view.dtype);
      const int inputs = static_cast<int>(operands.inputs.size());
      return view.buffer < inputs ? operands.inputs[view.buffer]
                                  : operands.outputs[view.buffer - inputs];
    };
    std::ranges::transform(graph_.inputs, of_graph_.inputs.begin(), address);
    std::ranges::transform(graph_.outputs, of_graph_.outputs.begin(), address);
    of_graph_.workspace = operands.workspace + table_bytes_;
  }

  Gpu& gpu_;
  Call graph_;
  int64_t table_bytes_ = 0;
  bool clears_workspace_ = false;
  std::shared_ptr<Kernel> before_;
  std::shared_ptr<Kernel> cudnn_;
  std::shared_ptr<Kernel> after_;
  Operands of_graph_;
};

}  // namespace

std::shared_ptr<Kernel> prepare_sdpa(Gpu& gpu, const Call& call, size_t cudnn_version,
                                     const PrepareSdpa& prepare_graph) {
  return std::make_shared<SdpaKernel>(gpu, call, cudnn_version, prepare_graph);
}

}  // namespace shardwright::internal
