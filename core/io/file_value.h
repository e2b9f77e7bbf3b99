// A parameter's first value that stays in its file, so that each rank reads only its share.
#pragma once

#include <string>

#include "core/base/array.h"

namespace shardwright::internal {

struct Ir;

// Row-major elements at an offset. Those of a `transposed` matrix lie column by column.
struct FileValue {
  std::string path;  // Absolute.
  int64_t offset = 0;
  DType dtype = DType::kFloat32;
  Shape shape;
  bool transposed = false;
};

// Reads one box of the value, in the file's type. A file that does not hold the value is a
// ValueError.
Array read_box(const FileValue& value, const Box& box);

// Puts the value in place of a parameter's initializer. It has the parameter's shape.
void give_from_file(Ir& graph, const std::string& parameter, FileValue value);

Array transposed(const Array& matrix);

}  // namespace shardwright::internal
