// A convolution or one of its gradients, as the library call "convolve": two of the three tensors
// give the other. core/ops/convolution_sizes.h has its attributes. All three are dense and of one
// type. With the flag "winograd", the workspace is laid out as winograd_sizes.h says.
#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"
#include "kernels/library/winograd_sizes.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

std::vector<View> fit_convolution(Call call, fuse::Emitter& emitter) {
  const Target& target = emitter.target();
  const View wanted = call.outputs[0];
  const DType given = promote(call.inputs[0].dtype, call.inputs[1].dtype);
  const DType dtype = target.libraries_take_halves ? given : widen(given);
  call.attrs.erase("shape");
  call.attrs.erase("dtype");
  for (View& view : call.inputs) view = emitter.dense(view, dtype, view.shape);
  if (wanted.dtype != dtype) call.outputs[0] = emitter.temporary(dtype, wanted.shape);
  if (target.has_winograd && suits_winograd(Convolution(call))) call.attrs["winograd"] = true;
  emitter.emit(call);
  if (wanted.dtype != dtype) emitter.copy(call.outputs[0], wanted);
  return {wanted};
}

int64_t convolution_workspace_bytes(const Call& call, const Target& target) {
  if (has_flag(call, "winograd"))
    return WinogradSizes(Convolution(call)).workspace * size_of(call.outputs[0].dtype);
  // cuDNN's fastest engines first copy all three tensors to another layout. The device chooses
  // among the engines that fit.
  constexpr int64_t kSpareBytes = 1 << 20;
  return target.reorders_convolutions ? 2 * memory_bytes(call) + kSpareBytes : 0;
}

bool has_convolution_operands(const Call& call, const Target& target) {
  if (call.inputs.size() != 2 || call.outputs.size() != 1) return false;
  const DType dtype = call.outputs[0].dtype;
  const auto fits = [&](const View& view) {
    return view.dtype == dtype && element_count(view.shape) > 0 && fuse::is_contiguous(view);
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
