// NumPy's array files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/array.h"
#include "runtime/data/data_stamp.h"

namespace shardwright::internal {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  std::string type_text;       // As in "<f4".
  std::optional<DType> dtype;  // None for a type that tensors cannot have.
  bool big_endian = false;
  bool by_columns = false;
  Shape shape;
  int64_t offset = 0;  // The byte offset of the first element.
};

// A header that is missing, damaged or truncated is a ValueError that names the file.
NpyHeader read_npy_header(const OpenFile& file);

// Where a file keeps the elements of a tensor.
struct StoredTensor {
  int64_t offset = 0;
  int64_t width = 0;  // The size of an element, in bytes.
  Shape strides;      // In elements, not bytes.
};

// Copies a box to `to`, at strides that count elements. It reads little more than the box holds.
void read_box(const OpenFile& file, const StoredTensor& tensor, const Box& box, std::byte* to,
              const Shape& strides);

// A .npy file of either endianness, in C or Fortran order. It holds no file descriptor.
class NpyFile {
 public:
  // A file that is malformed, truncated or of an unknown type is a ValueError.
  explicit NpyFile(DataFile file);

  const DataFile& file() const { return file_; }
  const TensorType& type() const { return type_; }

  // Copies a box to `to`, at strides that count elements.
  void read(const OpenFile& opened, const Box& box, std::byte* to, const Shape& strides) const {
    read_box(opened, stored_, box, to, strides);
  }
  // Converts the raw elements that `read` has copied to the host's representation.
  void decode(Array& array) const;
  Array read(const Box& box) const;

 private:
  DataFile file_;
  NpyHeader header_;
  TensorType type_;
  StoredTensor stored_;
};

}  // namespace shardwright::internal
