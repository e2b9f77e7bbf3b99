// NumPy's array files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/array.h"
#include "core/files.h"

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
NpyHeader read_npy_header(const std::filesystem::path& path, std::string_view bytes);

// A file in either byte order and either order of dimensions, read in place.
class NpyFile {
 public:
  // A file that is missing, malformed, truncated or of an unknown type is a ValueError.
  explicit NpyFile(const std::filesystem::path& path);

  const TensorType& type() const { return type_; }

  // Copies a box to `to`, at strides that count elements.
  void read(const Box& box, std::byte* to, const Shape& strides) const;
  // Makes an array sound once `read` has filled it.
  void decode(Array& array) const;
  Array read(const Box& box) const;

  // Takes the file out of this process's resident memory.
  void release() const { file_.release(file_.bytes()); }

 private:
  MappedFile file_;
  NpyHeader header_;
  TensorType type_;
  Shape strides_;
};

}  // namespace shardwright::internal
