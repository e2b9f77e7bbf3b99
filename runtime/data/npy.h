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
  int64_t offset = 0;  // Of the first element.
};

// A header that is missing, damaged or cut short is a ValueError that names the file.
NpyHeader read_npy_header(const OpenFile& file);

// Where a file keeps the elements of a tensor.
struct StoredTensor {
  int64_t offset = 0;
  int64_t width = 0;  // Of an element, in bytes.
  Shape strides;      // They count elements.
};

// Copies a box to `to`, at strides that count elements. It reads little more than the box holds.
void read_box(const OpenFile& file, const StoredTensor& tensor, const Box& box, std::byte* to,
              const Shape& strides);

// A file in either byte order and either order of dimensions. It holds nothing open.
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
  // Makes an array sound once `read` has filled it.
  void decode(Array& array) const;
  Array read(const Box& box) const;

 private:
  DataFile file_;
  NpyHeader header_;
  TensorType type_;
  StoredTensor stored_;
};

}  // namespace shardwright::internal
