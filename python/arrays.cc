// Element types, and arrays to and from DLPack.
#include <nanobind/ndarray.h>

#include "core/base/array.h"
#include "kernels/te/runner.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype to_dlpack(DType dtype) {
  const Code code = dtype == DType::kBool          ? Code::Bool
                    : dtype == DType::kBFloat16    ? Code::Bfloat
                    : is_float(dtype)              ? Code::Float
                    : internal::is_unsigned(dtype) ? Code::UInt
                                                   : Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType from_dlpack(nb::dlpack::dtype given) {
  for (int number = 0; number <= static_cast<int>(DType::kFloat64); ++number) {
    if (to_dlpack(static_cast<DType>(number)) == given) return static_cast<DType>(number);
  }
  throw TypeError("no element type is like the array's");
}

Array gather(DType dtype, const Shape& shape, const void* data, const Shape& strides) {
  Array array(dtype, shape);
  internal::copy_strided(shape, size_of(dtype), static_cast<const std::byte*>(data), strides,
                         array.bytes().data(), internal::dense_strides(shape));
  return dtype == DType::kBool ? Array::from_bytes(dtype, shape, array.bytes()) : std::move(array);
}

void copy_in(Array* self, const nb::ndarray<nb::ro, nb::device::cpu>& given) {
  const Shape shape(given.shape_ptr(), given.shape_ptr() + given.ndim());
  const Shape strides(given.stride_ptr(), given.stride_ptr() + given.ndim());
  new (self) Array(gather(from_dlpack(given.dtype()), shape, given.data(), strides));
}

// The result is a view, which keeps the array alive.
nb::ndarray<nb::numpy> view(Array& array) {
  const std::vector<size_t> shape(array.shape().begin(), array.shape().end());
  return {array.bytes().data(), shape.size(), shape.data(),
          nb::find(array),      nullptr,      to_dlpack(array.dtype())};
}

void borrow(Borrowed* self, const nb::ndarray<nb::ro>& given, bool writable) {
  ArrayView view(const_cast<void*>(given.data()), from_dlpack(given.dtype()),
                 Shape(given.shape_ptr(), given.shape_ptr() + given.ndim()));
  internal::check_shape(view.shape, 0);
  view.strides.assign(given.stride_ptr(), given.stride_ptr() + given.ndim());
  view.gpu = given.device_type() == nb::device::cuda::value ? given.device_id() : -1;
  view.writable = writable;
  new (self) Borrowed{view, std::make_shared<nb::ndarray<nb::ro>>(given)};
}

// Any array library can take the result through DLPack.
nb::ndarray<nb::array_api> empty_on_gpu(int gpu, ElementType type,
                                        const std::vector<size_t>& shape) {
  const int64_t bytes = element_count({shape.begin(), shape.end()}) * size_of(type.dtype);
  internal::Buffer* buffer = internal::te::allocate_on_gpu(gpu, bytes).release();
  const nb::capsule owner(buffer,
                          [](void* held) noexcept { delete static_cast<internal::Buffer*>(held); });
  return {
      buffer->data(),          shape.size(), shape.data(), owner, nullptr, to_dlpack(type.dtype),
      nb::device::cuda::value, gpu};
}

}  // namespace

void bind_arrays(nb::module_& module) {
  module.attr("MAX_DIMENSIONS") = internal::kMaxDimensions;
  nb::class_<ElementType>(module, "DType")
      .def("__init__", [](ElementType* self,
                          const std::string& name) { new (self) ElementType{dtype_named(name)}; })
      .def_prop_ro("name", [](ElementType self) { return to_string(self.dtype); })
      .def_prop_ro("itemsize", [](ElementType self) { return size_of(self.dtype); });

  nb::class_<Array>(module, "Array")
      .def("__init__", [](Array* self, ElementType type,
                          const Shape& shape) { new (self) Array(type.dtype, shape); })
      .def("__init__", copy_in, nb::sig("def __init__(self, array: object, /) -> None"))
      .def_prop_ro("dtype", [](const Array& self) { return ElementType{self.dtype()}; })
      .def_prop_ro("shape", &Array::shape)
      .def("cast", [](const Array& self, ElementType type) { return self.cast(type.dtype); })
      .def("repeated",
           [](const Array& self, const Shape& shape) {
             if (self.size() != 1) throw ValueError("only a scalar can be repeated");
             return gather(self.dtype(), shape, self.bytes().data(), Shape(shape.size(), 0));
           })
      .def("numpy", view, nb::sig("def numpy(self) -> typing.Any"))
      .def(
          "borrow",
          [](Array& self) {
            return Borrowed{self, nullptr};
          },
          nb::keep_alive<0, 1>());

  nb::class_<Borrowed>(module, "Borrowed")
      .def("__init__", borrow,
           nb::sig("def __init__(self, array: object, writable: bool, /) -> None"))
      .def_prop_ro("dtype", [](const Borrowed& self) { return ElementType{self.view.dtype}; })
      .def_prop_ro("shape", [](const Borrowed& self) { return self.view.shape; })
      .def_prop_ro("gpu", [](const Borrowed& self) { return self.view.gpu; });
  module.def("stream_of_gpu",
             [](int gpu) { return reinterpret_cast<uintptr_t>(internal::te::stream_of_gpu(gpu)); });
  module.def(
      "empty_on_gpu", empty_on_gpu,
      nb::sig("def empty_on_gpu(gpu: int, dtype: DType, shape: list[int], /) -> typing.Any"));
}

}  // namespace shardwright::python
