#include "runtime/data/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "core/base/boxes.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

// The text after `'key':` in the header, which is a Python dictionary.
std::string_view header_field(const fs::path& path, std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t value = header.find_first_not_of(": ", colon);
  if (value == std::string_view::npos)
    refuse_file(path, fmt::format("has no '{}' in its header", key));
  return header.substr(value);
}

Shape read_shape(const fs::path& path, std::string_view header) {
  std::string_view text = header_field(path, header, "shape");
  text = text.substr(0, text.find(')'));
  Shape shape;
  for (size_t at = 0; (at = text.find_first_not_of("(, ", at)) != std::string_view::npos;) {
    const auto [end, error] =
        std::from_chars(&text[at], text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) refuse_file(path, "has a damaged shape in its header");
    at = end - text.data();
  }
  if (!has_sound_size({DType::kInt64, shape}))
    refuse_file(path, "has a damaged shape in its header");
  return shape;
}

std::optional<DType> dtype_of_text(std::string_view text) {
  static const std::map<std::string_view, DType> kTypes = {
      {"b1", DType::kBool},    {"u1", DType::kUInt8},   {"i1", DType::kInt8},
      {"u2", DType::kUInt16},  {"i2", DType::kInt16},   {"u4", DType::kUInt32},
      {"i4", DType::kInt32},   {"u8", DType::kUInt64},  {"i8", DType::kInt64},
      {"f2", DType::kFloat16}, {"f4", DType::kFloat32}, {"f8", DType::kFloat64}};
  const auto found = text.empty() ? kTypes.end() : kTypes.find(text.substr(1));
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

NpyHeader read_npy_header(const OpenFile& file) {
  constexpr size_t kTypeTextShown = 16;
  constexpr int64_t kUsualBytes = 128;
  constexpr int64_t kMostBytes = 1 << 20;
  const fs::path path = file.path();
  std::string bytes = file.read(0, kUsualBytes);
  if (!bytes.starts_with(kNpyMagic))
    refuse_file(path, "is not a NumPy array file, as numpy.save writes");
  if (bytes.size() < 12) refuse_file(path, "ends within its header");
  const int version = static_cast<unsigned char>(bytes[6]);
  if (version < 1 || version > 3)
    refuse_file(path, fmt::format("has the unknown .npy version {}", version));
  const int64_t start = version == 1 ? 10 : 12;
  const int64_t length =
      version == 1 ? number_at<uint16_t>(bytes, 8) : number_at<uint32_t>(bytes, 8);
  if (start + length > file.size()) refuse_file(path, "ends within its header");
  if (start + length > std::ssize(bytes))
    bytes = file.read(0, std::min(start + length, kMostBytes));
  const std::string_view header = std::string_view(bytes).substr(start, length);

  std::string_view type = header_field(path, header, "descr").substr(1);
  type = type.substr(0, std::min(type.find_first_of("'\""), kTypeTextShown));
  return {.type_text = std::string(type),
          .dtype = dtype_of_text(type),
          .big_endian = type.starts_with('>'),
          .by_columns = header_field(path, header, "fortran_order").starts_with("True"),
          .shape = read_shape(path, header),
          .offset = start + length};
}

void read_box(const OpenFile& file, const StoredTensor& tensor, const Box& box, std::byte* to,
              const Shape& strides) {
  // Reading this much in vain costs less than another system call.
  constexpr int64_t kSpareBytes = 8192;
  const Shape shape = shape_of(box);
  const int64_t wanted = element_count(shape) * tensor.width;
  if (wanted == 0) return;
  int64_t first = tensor.offset;
  int64_t extent = tensor.width;
  bool is_laid_out_alike = true;
  std::optional<size_t> outermost;
  for (size_t d = 0; d < box.size(); ++d) {
    first += box[d].begin * tensor.strides[d] * tensor.width;
    if (shape[d] == 1) continue;
    extent += (shape[d] - 1) * tensor.strides[d] * tensor.width;
    is_laid_out_alike = is_laid_out_alike && strides[d] == tensor.strides[d];
    if (!outermost || tensor.strides[d] > tensor.strides[*outermost]) outermost = d;
  }
  if (!outermost || (is_laid_out_alike && extent == wanted))
    return file.read(first, std::span(to, wanted));
  if (extent <= 4 * wanted + kSpareBytes) {
    std::vector<std::byte> bytes(extent);
    file.read(first, bytes);
    return copy_strided(shape, tensor.width, bytes.data(), tensor.strides, to, strides);
  }
  const size_t d = *outermost;
  const int64_t half = shape[d] / 2;
  Box part = box;
  part[d].end = box[d].begin + half;
  read_box(file, tensor, part, to, strides);
  part[d] = {part[d].end, box[d].end};
  read_box(file, tensor, part, to + half * strides[d] * tensor.width, strides);
}

NpyFile::NpyFile(DataFile file)
    : file_(std::move(file)), header_(read_npy_header(OpenFile(file_))) {
  const std::string& path = file_.path;
  if (!header_.dtype) {
    refuse_file(path, fmt::format("has elements of type '{}', and a tensor's are bools, integers "
                                  "or floats of at most 64 bits",
                                  header_.type_text));
  }
  type_ = {*header_.dtype, header_.shape};
  if (const int64_t room = file_.size - header_.offset; room != type_.bytes()) {
    refuse_file(path, fmt::format("has {} bytes of elements, but its header says {}, which takes "
                                  "{}: it is truncated or damaged",
                                  room, describe(type_), type_.bytes()));
  }
  Shape shape = type_.shape;
  if (header_.by_columns) std::ranges::reverse(shape);
  stored_ = {header_.offset, size_of(type_.dtype), dense_strides(shape)};
  if (header_.by_columns) std::ranges::reverse(stored_.strides);
}

void NpyFile::decode(Array& array) const {
  const int64_t width = size_of(type_.dtype);
  const std::span<std::byte> bytes = array.bytes();
  if (type_.dtype == DType::kBool) array = Array::from_bytes(DType::kBool, array.shape(), bytes);
  if (!header_.big_endian || width == 1) return;
  for (auto element = bytes.begin(); element != bytes.end(); element += width)
    std::reverse(element, element + width);
}

Array NpyFile::read(const Box& box) const {
  Array array(type_.dtype, shape_of(box));
  read(OpenFile(file_), box, array.bytes().data(), dense_strides(array.shape()));
  decode(array);
  return array;
}

}  // namespace shardwright::internal
