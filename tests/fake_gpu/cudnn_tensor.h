// cuDNN's tensor descriptors, and moving their elements between device memory and dense arrays.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "tests/fake_gpu/cudnn_descriptor.h"

namespace fake_gpu::cudnn {

struct Tensor {
  explicit Tensor(const Descriptor& descriptor);

  int64_t uid;
  cudnnDataType_t type;
  Sizes dims;
  Sizes strides;
  int64_t alignment;  // The bytes that its address was promised to be a multiple of.
  bool is_virtual;    // It exists only between two operations.
  bool by_value;      // It is a scalar in host memory.
  // For a ragged tensor, where each entry of its batch starts and where the last ends, in elements.
  std::shared_ptr<const Tensor> ragged_offsets;
};

int64_t count_of(const Sizes& dims);
Sizes row_major_strides(const Sizes& dims);

// Calls `visit(index)` for each row of an array, in order. The last number of `index` is 0.
template <typename Visit>
void for_each_row(const Sizes& dims, Visit visit) {
  Sizes index(dims.size());
  for (int64_t rows = count_of(dims) / dims.back(); rows > 0; --rows) {
    visit(index);
    for (int d = static_cast<int>(dims.size()) - 2; d >= 0 && ++index[d] == dims[d]; --d)
      index[d] = 0;
  }
}

int64_t element_bytes(const Tensor& tensor);
// The bytes from a tensor's first element to the end of its last.
size_t reach_of(const Tensor& tensor);

// The elements in row-major order. T is float or double.
template <typename T>
std::vector<T> load(const Tensor& tensor, const std::byte* memory);
template <typename T>
void store(const Tensor& tensor, const std::vector<T>& values, std::byte* memory);

// Rounds to the nearest numbers of a 16-bit float type, and leaves them alone for other types.
void round_to(cudnnDataType_t type, std::vector<float>& values);

}  // namespace fake_gpu::cudnn
