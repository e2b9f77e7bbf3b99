// Fits a node's matrices to LAPACK, which takes them column by column.
#include <utility>

#include "core/expr/body.h"
#include "kernels/fuse/expansion.h"

namespace shardwright::internal::fuse {
namespace {

View flipped(View view) {
  const size_t last = view.shape.size() - 1;
  std::swap(view.shape[last], view.shape[last - 1]);
  std::swap(view.strides[last], view.strides[last - 1]);
  return view;
}

// With all the leading dimensions as one.
Shape batched(const View& view) {
  const auto own = view.shape.end() - (is_float(view.dtype) ? 2 : 1);
  Shape shape(own, view.shape.end());
  shape.insert(shape.begin(), element_count({view.shape.begin(), own}));
  return shape;
}

View identities(const View& like, Emitter& emitter) {
  const std::vector<TensorType> no_inputs;
  const Attrs none;
  Body body(no_inputs, none, 0);
  const Exprs at = body.indices(like.shape);
  body.store(at, binary(Code::kEqual, at[1], at[2]), like.dtype);
  View made = emitter.temporary(like.dtype, like.shape);
  emitter.emit({.outputs = {made}, .body = body.compute()});
  return made;
}

}  // namespace

std::vector<View> expand_lapack(Call call, Emitter& emitter) {
  const auto by_columns = [](const View& view) {
    return is_float(view.dtype) ? flipped(view) : view;
  };
  for (View& view : call.inputs)
    view = emitter.dense(by_columns(view), view.dtype, batched(by_columns(view)));
  std::vector<View> results;
  for (View& view : call.outputs) {
    const View made = emitter.temporary(view.dtype, by_columns(view).shape);
    results.push_back(by_columns(made));
    view = emitter.dense(made, made.dtype, batched(made));
  }
  // cuSOLVER has no getri.
  if (emitter.target().device == DeviceKind::kCuda &&
      attr<std::string>(call.attrs, "routine") == "getri") {
    call.attrs["routine"] = std::string("getrs");
    call.inputs.insert(call.inputs.begin(), identities(call.inputs[0], emitter));
  }
  emitter.emit(std::move(call));
  return results;
}

}  // namespace shardwright::internal::fuse
