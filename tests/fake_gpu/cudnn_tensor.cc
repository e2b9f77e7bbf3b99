#include "tests/fake_gpu/cudnn_tensor.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <functional>
#include <numeric>
#include <string>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu::cudnn {
namespace {

// Calls `visit` with a value of the C++ type of a tensor's elements.
template <typename Visit>
auto with_element(cudnnDataType_t type, Visit visit) {
  if (type == CUDNN_DATA_BFLOAT16) return visit(__nv_bfloat16{});
  if (type == CUDNN_DATA_HALF) return visit(__half{});
  if (type == CUDNN_DATA_FLOAT) return visit(float{});
  if (type == CUDNN_DATA_DOUBLE) return visit(double{});
  if (type == CUDNN_DATA_INT32) return visit(int32_t{});
  if (type == CUDNN_DATA_INT64) return visit(int64_t{});
  undefined_behaviour("the cuDNN stand-in has no tensors of data type " + std::to_string(type));
}

// The 16-bit floats convert only to and from float.
template <typename To, typename From>
To convert(From value) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visit(place in row-major order, offset in memory)` for each element.
template <typename Visit>
void for_each_element(const Tensor& tensor, Visit visit) {
  const int64_t length = tensor.dims.back();
  const int64_t step = tensor.strides.back();
  int64_t place = 0;
  for_each_row(tensor.dims, [&](const Sizes& index) {
    const int64_t first =
        std::inner_product(index.begin(), index.end(), tensor.strides.begin(), int64_t{0});
    for (int64_t i = 0; i < length; ++i) visit(place + i, first + i * step);
    place += length;
  });
}

}  // namespace

Tensor::Tensor(const Descriptor& descriptor)
    : uid(descriptor.integer(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
      type(static_cast<cudnnDataType_t>(descriptor.integer(CUDNN_ATTR_TENSOR_DATA_TYPE))),
      dims(descriptor.integers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
      strides(descriptor.integers.at(CUDNN_ATTR_TENSOR_STRIDES)),
      alignment(descriptor.integer(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
      is_virtual(descriptor.integer(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0),
      by_value(descriptor.integer(CUDNN_ATTR_TENSOR_IS_BY_VALUE) != 0) {
  if (descriptor.has_child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC))
    ragged_offsets =
        std::make_shared<Tensor>(descriptor.child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC));
}

int64_t count_of(const Sizes& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies());
}

Sizes row_major_strides(const Sizes& dims) {
  Sizes strides(dims.size());
  std::exclusive_scan(dims.rbegin(), dims.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  return strides;
}

int64_t element_bytes(const Tensor& tensor) {
  return with_element(tensor.type, [](auto element) { return int64_t{sizeof(element)}; });
}

size_t reach_of(const Tensor& tensor) {
  int64_t last = 0;
  for (size_t d = 0; d < tensor.dims.size(); ++d) last += (tensor.dims[d] - 1) * tensor.strides[d];
  return (last + 1) * element_bytes(tensor);
}

template <typename T>
std::vector<T> load(const Tensor& tensor, const std::byte* memory) {
  std::vector<T> values(count_of(tensor.dims));
  with_element(tensor.type, [&]<typename Element>(Element) {
    const auto* elements = reinterpret_cast<const Element*>(memory);
    for_each_element(tensor,
                     [&](int64_t place, int64_t at) { values[place] = convert<T>(elements[at]); });
  });
  return values;
}

template <typename T>
void store(const Tensor& tensor, const std::vector<T>& values, std::byte* memory) {
  with_element(tensor.type, [&]<typename Element>(Element) {
    auto* elements = reinterpret_cast<Element*>(memory);
    for_each_element(
        tensor, [&](int64_t place, int64_t at) { elements[at] = convert<Element>(values[place]); });
  });
}

template std::vector<float> load(const Tensor&, const std::byte*);
template std::vector<double> load(const Tensor&, const std::byte*);
template void store(const Tensor&, const std::vector<float>&, std::byte*);
template void store(const Tensor&, const std::vector<double>&, std::byte*);

void round_to(cudnnDataType_t type, std::vector<float>& values) {
  if (type != CUDNN_DATA_BFLOAT16 && type != CUDNN_DATA_HALF) return;
  with_element(type, [&]<typename Element>(Element) {
    for (float& value : values) value = convert<float>(convert<Element>(value));
  });
}

}  // namespace fake_gpu::cudnn
