#include "core/op/builders.h"

namespace shardwright::internal {

Tensor converted(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : x.astype(dtype); }

Tensor iota(const Tensor& beside, int64_t count, DType dtype) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("Iota"), .attrs = {{"count", count}, {"dtype", dtype}}})[0];
}

Tensor scalar(const Tensor& beside, const Attr& number, DType dtype) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("Full"),
                .attrs = {{"shape", Shape()}, {"dtype", dtype}, {"value", number}}})[0];
}

Tensor general_matmul(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype) {
  return apply("Product", {a, b}, {{"equation", equation}, {"dtype", dtype}});
}

Tensor strided(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step) {
  return apply("Narrow", {x},
               {{"axis", axis}, {"start", start}, {"length", length}, {"step", step}});
}

Tensor placed(const Tensor& x, int64_t axis, int64_t start, int64_t size, int64_t step,
              const Attr& fill) {
  return apply("Place", {x},
               {{"axis", axis}, {"start", start}, {"size", size}, {"step", step}, {"fill", fill}});
}

Tensor along_axis(const Tensor& values, int64_t axis, const Tensor& x) {
  Shape shape = values.shape();
  shape.resize(shape.size() + x.ndim() - 1 - axis, 1);
  return values.reshape(shape);
}

}  // namespace shardwright::internal
