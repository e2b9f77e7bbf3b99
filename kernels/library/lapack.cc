// Factorisations and solves, as the library call "lapack".
//
// The attribute "routine" says which. Matrices are dense float32 or float64 [batch, columns, rows],
// which is LAPACK's column-major order, and pivots are int32 [batch, n] that count from 1. A matrix
// that has no such result is an Error.
//
//   "potrf"   a -> its lower Cholesky factor
//   "getrf"   a -> (lu, pivots)
//   "getrs"   (b, lu, pivots) -> x
//   "getri"   (lu, pivots) -> the inverse, where the target has it
#include <algorithm>
#include <utility>

#include "core/expr/body.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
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

View identities(const View& like, fuse::Emitter& emitter) {
  const std::vector<TensorType> no_inputs;
  const Attrs none;
  Body body(no_inputs, none, 0);
  const Exprs at = body.indices(like.shape);
  body.store(at, binary(Code::kEqual, at[1], at[2]), like.dtype);
  View made = emitter.temporary(like.dtype, like.shape);
  emitter.emit({.outputs = {made}, .body = body.compute()});
  return made;
}

// A node's matrices are row-major, so each is copied to the transposed order.
std::vector<View> fit_lapack(Call call, fuse::Emitter& emitter) {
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
  // An inverse is also the solution for the identity.
  if (!emitter.target().has_getri && attr<std::string>(call.attrs, "routine") == "getri") {
    call.attrs["routine"] = std::string("getrs");
    call.inputs.insert(call.inputs.begin(), identities(call.inputs[0], emitter));
  }
  emitter.emit(std::move(call));
  return results;
}

bool fits_its_routine(const Call& call, const Target& /*target*/) {
  if (!has_attr<std::string>(call, "routine") || call.outputs.empty()) return false;
  const View& result = call.outputs[0];
  if (result.shape.size() != 3 || !is_wide_float(result.dtype)) return false;
  const int64_t batch = result.shape[0];
  const int64_t n = result.shape[2];
  const TensorType square{result.dtype, {batch, n, n}};
  const TensorType pivots{DType::kInt32, {batch, n}};
  const auto are = [](const std::vector<View>& views, const std::vector<TensorType>& types) {
    return std::ranges::equal(views, types, [](const View& view, const TensorType& type) {
      return view.dtype == type.dtype && view.shape == type.shape &&
             view.strides == dense_strides(type.shape);
    });
  };
  const auto& routine = attr<std::string>(call.attrs, "routine");
  const TensorType sides{result.dtype, result.shape};
  if (routine == "potrf") return are(call.inputs, {square}) && are(call.outputs, {square});
  if (routine == "getrf") return are(call.inputs, {square}) && are(call.outputs, {square, pivots});
  if (routine == "getri") return are(call.inputs, {square, pivots}) && are(call.outputs, {square});
  return routine == "getrs" && are(call.inputs, {sides, square, pivots}) &&
         are(call.outputs, {sides});
}

// It has between a third and two thirds of a matmul's work, and does that at a lower rate.
double lapack_seconds(const Call& call, const KernelTimes& times) {
  const Shape& x = call.outputs[0].shape;
  return times.matmul(matmul_shape({x[0], x[1], x[2], x[2]}), size_of(call.outputs[0].dtype));
}

}  // namespace

LibraryCallEntry lapack_call() {
  return {
      .kind = CallKind("lapack"),
      .listing = {.library = "lapack",
                  .nodes = {{"getrf", {"Getrf", "Solve", "Inv"}},
                            {"getrs", {"Getrs"}},
                            {"getri", {"Getri"}},
                            {"potrf", {"Potrf", "Cholesky"}}},
                  .expansions = {vendor_expansion("LAPACKE", DeviceKind::kCpu),
                                 vendor_expansion("cuSOLVER", DeviceKind::kCuda)}},
      .fit = fit_lapack,
      // A factorisation waits for its result, to report a matrix that has none.
      .can_be_recorded = false,
      .has_operands = fits_its_routine,
      .seconds = lapack_seconds,
  };
}

}  // namespace shardwright::internal
