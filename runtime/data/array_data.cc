#include "runtime/data/array_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <utility>

#include "core/base/boxes.h"
#include "core/base/error.h"
#include "runtime/data/sample_order.h"

namespace shardwright::internal {
namespace {

// One element for each of an input's dimensions, in the order that its file has them.
template <typename T>
std::vector<T> with_batch_first(std::vector<T> list, int64_t batch_dim) {
  std::rotate(list.begin(), list.begin() + batch_dim, list.begin() + batch_dim + 1);
  return list;
}

// The index and the text of an element.
using Element = std::pair<int64_t, std::string>;

template <typename Integer>
std::optional<Element> find_outside(const Array& values, const IntegerLimit& limit) {
  const std::string_view bytes = as_text(values.bytes());
  for (int64_t i = 0, count = values.size(); i < count; ++i) {
    const auto value = number_at<Integer>(bytes, i * sizeof(Integer));
    if ((std::cmp_less(value, limit.lowest) || std::cmp_greater(value, limit.highest)) &&
        !(limit.ignored && std::cmp_equal(value, *limit.ignored)))
      return Element(i, std::to_string(value));
  }
  return std::nullopt;
}

std::optional<Element> find_outside(const Array& values, const IntegerLimit& limit) {
  const int64_t width = size_of(values.dtype());
  switch (values.dtype() == DType::kBool || is_unsigned(values.dtype()) ? width : -width) {
    case 1:
      return find_outside<uint8_t>(values, limit);
    case -1:
      return find_outside<int8_t>(values, limit);
    case 2:
      return find_outside<uint16_t>(values, limit);
    case -2:
      return find_outside<int16_t>(values, limit);
    case 4:
      return find_outside<uint32_t>(values, limit);
    case -4:
      return find_outside<int32_t>(values, limit);
    case 8:
      return find_outside<uint64_t>(values, limit);
    default:
      return find_outside<int64_t>(values, limit);
  }
}

}  // namespace

InputFile::InputFile(ArrayInput input)
    : input_(std::move(input)), file_(input_.file ? *input_.file : find_data_file(input_.path)) {
  const Shape& shape = file_.type().shape;
  if (!has_samples()) {
    if (shape == input_.shape) return;
    refuse_file(input_.path, fmt::format("has shape {}, but must have {}, since the input has no "
                                         "batch dimension",
                                         to_string(shape), to_string(input_.shape)));
  }
  Shape wanted = with_batch_first(input_.shape, input_.batch_dim);
  if (!shape.empty()) wanted[0] = shape[0];
  if (shape != wanted) {
    std::string sample;
    for (size_t d = 1; d < wanted.size(); ++d) sample += fmt::format(", {}", wanted[d]);
    refuse_file(input_.path, fmt::format("has shape {}, but must have [N{}] for N samples",
                                         to_string(shape), sample));
  }
  if (samples() == 0) refuse_file(input_.path, "has no samples");
}

int64_t InputFile::row_of(int64_t step, int64_t place, uint64_t seed, bool shuffle) const {
  const int64_t sample = (step - 1) * batch() + place;
  return shuffle ? shuffled_sample(sample, samples(), seed) : sample % samples();
}

Array InputFile::read(int64_t step, const Box& box, uint64_t seed, bool shuffle) const {
  if (!lies_within(box, input_.shape))
    throw ValueError(fmt::format("\"{}\" has no part {}", input_.name, slice_text(box)));
  if (!has_samples()) {
    Array array = file_.read(box);
    check_limits(array, box, {});
    return array;
  }
  const OpenFile opened(file_.file());
  Array array(file_.type().dtype, shape_of(box));
  const Shape strides = with_batch_first(dense_strides(array.shape()), input_.batch_dim);
  Box part = with_batch_first(box, input_.batch_dim);
  const Range places = part[0];
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < places.size(); ++i) {
    const int64_t row = rows.emplace_back(row_of(step, places.begin + i, seed, shuffle));
    part[0] = {row, row + 1};
    file_.read(opened, part, array.bytes().data() + i * strides[0] * size_of(array.dtype()),
               strides);
  }
  file_.decode(array);
  check_limits(array, box, rows);
  return array;
}

void InputFile::check_limits(const Array& values, const Box& box,
                             const std::vector<int64_t>& rows) const {
  for (const IntegerLimit& limit : input_.limits) {
    const std::optional<Element> outside = find_outside(values, limit);
    if (!outside) continue;
    const Shape strides = dense_strides(values.shape());
    Shape index;
    for (size_t d = 0; d < box.size(); ++d)
      index.push_back(box[d].begin + outside->first / strides[d] % box[d].size());
    if (has_samples()) {
      index = with_batch_first(index, input_.batch_dim);
      index[0] = rows[index[0] - box[input_.batch_dim].begin];
    }
    const Shape file_strides = dense_strides(file_.type().shape);
    throw ValueError(fmt::format(
        "{}: element {} of the file \"{}\" is {}, but must be from {} to {}{}. Its index is {}",
        limit.reader,
        std::inner_product(index.begin(), index.end(), file_strides.begin(), int64_t{0}),
        file_.file().path, outside->second, limit.lowest, limit.highest,
        limit.ignored ? fmt::format(", or {}", *limit.ignored) : "", to_string(index)));
  }
}

ArrayData::ArrayData(const ArrayOptions& options) : seed_(options.seed), shuffle_(options.shuffle) {
  for (const ArrayInput& input : options.inputs) files_.emplace(input.name, input);
}

Reader ArrayData::reader(int64_t step) const {
  if (step < 1) throw ValueError(fmt::format("there is no step {}: they count from 1", step));
  return [this, step](const std::string& name, const Box& box) {
    const auto file = files_.find(name);
    if (file == files_.end()) throw ValueError(fmt::format("no file was given for \"{}\"", name));
    return file->second.read(step, box, seed_, shuffle_);
  };
}

std::string ArrayData::describe_samples(int64_t step) const {
  constexpr int64_t kMostShown = 64;
  std::vector<std::string> names;
  const InputFile* any = nullptr;
  for (const auto& [name, file] : files_) {
    if (!file.has_samples()) continue;
    any = &file;
    names.push_back(fmt::format("\"{}\"", file.file().file().path));
  }
  if (any == nullptr) return "the same inputs as in every step";
  std::vector<int64_t> rows;
  for (int64_t place = 0; place < std::min(any->batch(), kMostShown); ++place)
    rows.push_back(any->row_of(step, place, seed_, shuffle_));
  const int64_t more = any->batch() - std::ssize(rows);
  return fmt::format("row{} {}{} of {}", rows.size() == 1 ? "" : "s", fmt::join(rows, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "", fmt::join(names, " and "));
}

}  // namespace shardwright::internal
