#include "core/io/file_value.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/graph/ir.h"
#include "core/io/files.h"

namespace shardwright::internal {
namespace {

// Copies a tile at a time, so that both sides stay in the cache.
template <size_t kWidth>
void transpose(const std::byte* from, std::byte* to, int64_t rows, int64_t columns) {
  constexpr int64_t kTile = 32;
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = top; r < std::min(top + kTile, rows); ++r)
        std::memcpy(to + (c * rows + r) * kWidth, from + (r * columns + c) * kWidth, kWidth);
    }
  }
}

}  // namespace

Array transposed(const Array& matrix) {
  const Shape& shape = matrix.shape();
  Array result(matrix.dtype(), {shape.at(1), shape.at(0)});
  const int64_t width = size_of(matrix.dtype());
  const auto copy = width == 1   ? transpose<1>
                    : width == 2 ? transpose<2>
                    : width == 4 ? transpose<4>
                                 : transpose<8>;
  copy(matrix.bytes().data(), result.bytes().data(), shape[0], shape[1]);
  return result;
}

Array read_box(const FileValue& value, const Box& box) {
  if (value.transposed) {
    const FileValue stored{
        value.path, value.offset, value.dtype, {value.shape.at(1), value.shape.at(0)}};
    return transposed(read_box(stored, {box.at(1), box.at(0)}));
  }
  const MappedFile file(value.path);
  const int64_t width = size_of(value.dtype);
  if (value.offset < 0 ||
      element_count(value.shape) * width > std::ssize(file.bytes()) - value.offset)
    refuse_file(value.path, "is shorter than when the model was loaded");
  if (box.empty() || box.size() != value.shape.size())
    throw Error("a value in a file has dimensions, and its part has as many");
  Array part(value.dtype, shape_of(box));
  const Shape strides = dense_strides(value.shape);
  const int64_t run = box.back().size();
  for (int64_t row = 0; row * run < part.size(); ++row) {
    int64_t first = box.back().begin;
    int64_t rest = row;
    for (size_t d = box.size() - 1; d-- > 0; rest /= box[d].size())
      first += (box[d].begin + rest % box[d].size()) * strides[d];
    std::memcpy(&part.bytes()[row * run * width], &file.bytes()[value.offset + first * width],
                run * width);
  }
  return part;
}

void give_from_file(Ir& graph, const std::string& parameter, FileValue value) {
  Attrs& attrs = graph.nodes[graph.values[graph.sources.at(parameter)].node].attrs;
  std::erase_if(attrs, [](const auto& entry) {
    return entry.first != "name" && entry.first != "shape" && entry.first != "dtype" &&
           entry.first != "trainable";
  });
  graph.stored_types[parameter] = value.dtype;
  graph.files.insert_or_assign(parameter, std::move(value));
}

}  // namespace shardwright::internal
