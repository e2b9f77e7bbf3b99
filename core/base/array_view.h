// Elements in memory that someone else owns.
#pragma once

#include "core/base/array.h"

namespace shardwright {

struct ArrayView {
  ArrayView(void* data, DType dtype, Shape shape)
      : data(data), dtype(dtype), shape(std::move(shape)) {}
  // NOLINTBEGIN(google-explicit-constructor): an array serves wherever a view does.
  ArrayView(Array& array) : ArrayView(array.bytes().data(), array.dtype(), array.shape()) {}
  ArrayView(const Array& array) : ArrayView(const_cast<Array&>(array)) { writable = false; }
  // NOLINTEND(google-explicit-constructor)

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int64_t size() const { return element_count(shape); }

  void* data;
  DType dtype;
  Shape shape;
  Shape strides = internal::dense_strides(shape);  // In elements, and not negative.
  int gpu = -1;  // The GPU whose memory it is in, or -1 for the host's.
  bool writable = true;
};

}  // namespace shardwright
