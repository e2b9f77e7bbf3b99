// Fits a convolution's operands to the device's library.
#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library/winograd_sizes.h"

namespace shardwright::internal::fuse {

void expand_convolution(Call call, Emitter& emitter) {
  const View wanted = call.outputs[0];
  if (element_count(call.inputs[0].shape) == 0 || element_count(call.inputs[1].shape) == 0)
    return emitter.fill_with_zeros(wanted);
  const bool cuda = emitter.target().device == DeviceKind::kCuda;
  const DType given = promote(call.inputs[0].dtype, call.inputs[1].dtype);
  const DType dtype = cuda ? given : widen(given);
  call.attrs.erase("shape");
  call.attrs.erase("dtype");
  for (View& view : call.inputs) view = emitter.dense(view, dtype, view.shape);
  if (wanted.dtype != dtype) call.outputs[0] = emitter.temporary(dtype, wanted.shape);
  // cuDNN's fastest engines first put all three in another order. It gets those that fit.
  constexpr int64_t kSpareBytes = 1 << 20;
  call.workspace_bytes = cuda ? 2 * memory_bytes(call) + kSpareBytes : 0;
  if (const Convolution sizes(call); !cuda && suits_winograd(sizes)) {
    call.attrs["winograd"] = true;
    call.workspace_bytes = WinogradSizes(sizes).workspace * size_of(dtype);
  }
  emitter.emit(call);
  if (wanted.dtype != dtype) emitter.copy(call.outputs[0], wanted);
}

}  // namespace shardwright::internal::fuse
