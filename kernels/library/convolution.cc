// A convolution or one of its gradients, as the library call "convolve": two of the three tensors
// give the other. core/ops/convolution_sizes.h has its attributes. All three are of one type, and
// dense in the channels-last order. With the flag "winograd", the workspace is laid out as
// winograd_sizes.h says. A 1 x 1 convolution is a matmul instead.
#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/memory_order.h"
#include "kernels/fuse/views.h"
#include "kernels/library/winograd_sizes.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

bool is_pointwise_convolution(const Convolution& c) {
  const size_t dims = c.stride.size();
  return c.groups() == 1 && c.spatial(Convolution::kW) == Shape(dims, 1) &&
         c.stride == Shape(dims, 1) && c.padding == Shape(dims, 0);
}

// With a row for each pixel, x is [pixels, channels], w is [outputs, channels] and y = x w^T.
Call pointwise_as_matmul(const Call& call, Convolution::Part wanted) {
  const auto matrix = [](const View& view, bool transposed) {
    const int64_t columns = view.shape[1];
    const Shape shape = {1, element_count(view.shape) / columns, columns};
    View result{view.buffer, view.dtype, view.offset, shape, dense_strides(shape)};
    if (transposed) result = fuse::pick(result, {0, 2, 1});
    // A single row or column is its own transpose, and BLAS needs a legal leading dimension.
    if (shape[1] == 1 || columns == 1) result.strides = dense_strides(result.shape);
    return result;
  };
  Call matmul{.kind = CallKind::kMatMul,
              .attrs = {{"accumulate", false}},
              .outputs = {matrix(call.outputs[0], false)}};
  if (wanted == Convolution::kW) {
    matmul.inputs = {matrix(call.inputs[1], true), matrix(call.inputs[0], false)};
  } else {
    matmul.inputs = {matrix(call.inputs[0], false),
                     matrix(call.inputs[1], wanted == Convolution::kY)};
  }
  return matmul;
}

// The bytes of the activations whose channels lie apart, so that they must be transposed. A picture
// with a few colours does not count, as it is fed so and costs little.
int64_t transposed_image_bytes(const Call& call, const Convolution& sizes) {
  constexpr int64_t kMostColours = 4;
  int64_t bytes = 0;
  for (size_t k = 0; k < call.inputs.size(); ++k) {
    const View& view = call.inputs[k];
    if (sizes.order[k] != Convolution::kW && view.shape[1] > kMostColours && view.strides[1] > 1)
      bytes += element_count(view.shape) * size_of(view.dtype);
  }
  return bytes;
}

std::vector<View> fit_convolution(Call call, fuse::Emitter& emitter) {
  const Target& target = emitter.target();
  const Convolution sizes(call);
  const View wanted = call.outputs[0];
  const DType given = promote(call.inputs[0].dtype, call.inputs[1].dtype);
  const DType dtype = target.libraries_take_halves ? given : widen(given);
  const bool is_matmul = is_pointwise_convolution(sizes);
  // A matmul can give the float32 sums of 16-bit operands as they are.
  const DType result_type = is_matmul && wanted.dtype == widen(dtype) ? wanted.dtype : dtype;
  const std::vector<int> order = channels_last_order(wanted.shape.size());
  const int64_t transposed_bytes = transposed_image_bytes(call, sizes);

  call.attrs.erase("shape");
  call.attrs.erase("dtype");
  for (View& view : call.inputs) view = fuse::dense_in_order(view, dtype, order, emitter);
  const bool in_place = wanted.dtype == result_type && fuse::lies_in_order(wanted, order);
  const int buffer = in_place ? wanted.buffer : emitter.temporary(result_type, wanted.shape).buffer;
  const View result = fuse::view_in_order(buffer, {result_type, wanted.shape}, order);
  call.outputs = {result};
  if (target.has_winograd && suits_winograd(sizes)) call.attrs["winograd"] = true;
  if (is_matmul) call = pointwise_as_matmul(call, sizes.wanted);
  if (transposed_bytes > 0) {
    emitter.note_slow(
        {.kind = "convolution_layout",
         .why = "it copies its image to channels-last",
         .remedy = "Feed or store that tensor with its channels last, and transpose it in the "
                   "model. A tensor that is gathered or flattened between layers is copied too.",
         .extra_bytes = transposed_bytes,
         .fast = call});
  }
  emitter.emit(std::move(call));
  if (!in_place) emitter.copy(result, wanted);
  return {wanted};
}

// Whether cuDNN's fastest engines take the operands as they lie. They run on tensor cores, and load
// 16 bytes of a pixel's channels at a time. Those for plain float32 and float64 prefer NCHW.
bool is_read_in_place(const Call& call) {
  const Convolution c(call);
  const DType dtype = call.inputs[0].dtype;
  const auto is_aligned = [&](const View& view) {
    const int64_t together = c.channels() == 1 && c.outputs() == 1 ? c.groups() : view.shape[1];
    return (together | view.offset) * size_of(dtype) % 16 == 0;
  };
  return (is_half(dtype) || (has_flag(call, "tf32") && c.groups() == 1)) &&
         std::ranges::all_of(call.inputs, is_aligned) && is_aligned(call.outputs[0]);
}

int64_t convolution_workspace_bytes(const Call& call, const Target& target) {
  if (has_flag(call, "winograd"))
    return WinogradSizes(Convolution(call)).workspace * size_of(call.outputs[0].dtype);
  if (!target.reorders_convolutions) return 0;
  // The device chooses among the engines that fit. Those that pad or reorder copy all three
  // tensors, and the others need room only for the partial sums of the weights' gradient.
  constexpr int64_t kSpareBytes = 1 << 20;
  constexpr int64_t kPartialSumBytes = 32 << 20;
  const int64_t with_copies = 2 * memory_bytes(call) + kSpareBytes;
  if (!is_read_in_place(call)) return with_copies;
  const bool sums = Convolution(call).wanted == Convolution::kW;
  return std::min(with_copies, sums ? kPartialSumBytes : kSpareBytes);
}

bool has_convolution_operands(const Call& call, const Target& target) {
  if (call.inputs.size() != 2 || call.outputs.size() != 1) return false;
  const DType dtype = call.outputs[0].dtype;
  const auto fits = [&](const View& view) {
    return view.dtype == dtype && element_count(view.shape) > 0 &&
           view.strides == channels_last_strides(view.shape);
  };
  try {
    const Convolution sizes(call);
    if (has_flag(call, "winograd") &&
        (!suits_winograd(sizes) ||
         call.workspace_bytes < convolution_workspace_bytes(call, target)))
      return false;
  } catch (const std::exception&) {
    return false;
  }
  return is_float(dtype) && (!is_half(dtype) || target.libraries_take_halves) &&
         std::ranges::all_of(call.inputs, fits) && fits(call.outputs[0]);
}

double convolution_seconds(const Call& call, const KernelTimes& times) {
  // Winograd's method leaves a quarter of the multiplications, but its transforms cost more.
  const double share = has_flag(call, "winograd") ? 0.6 : 1;
  return share *
         times.matmul(matmul_shape(Convolution(call).as_product()), size_of(call.inputs[0].dtype));
}

}  // namespace

LibraryCallEntry convolution_call() {
  return {
      .kind = CallKind("convolve"),
      .listing = {.library = "dnn",
                  .needs = {"blas"},
                  .nodes = {{"convolution", {"Conv", "ConvTranspose"}}},
                  .expansions = {{"BLAS", {"OpenBLAS"}, DeviceKind::kCpu},
                                 vendor_expansion("cuDNN", DeviceKind::kCuda),
                                 {kPure}}},
      .empty_input = EmptyInput::kGivesZeros,
      .fit = fit_convolution,
      .workspace_bytes = convolution_workspace_bytes,
      .has_operands = has_convolution_operands,
      .matrix_flops =
          [](const Call& call) { return 2 * element_count(Convolution(call).as_product()); },
      .seconds = convolution_seconds,
  };
}

}  // namespace shardwright::internal
