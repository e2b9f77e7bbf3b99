#include "launcher/job/predict.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "parallel/plan/feeds.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {
namespace {

Box part_of(const Shape& shape, int64_t dim, Range range) {
  Box box = whole_box(shape);
  box[dim] = range;
  return box;
}

Array batch_of(const Array& samples, int64_t dim, Range range, int64_t batch) {
  Shape shape = samples.shape();
  shape[dim] = batch;
  Array filled(samples.dtype(), shape);
  const int64_t count = range.end - range.begin;
  filled.assign(part_of(shape, dim, {0, count}),
                samples.slice(part_of(samples.shape(), dim, range)));
  const Array last = samples.slice(part_of(samples.shape(), dim, {range.end - 1, range.end}));
  for (int64_t i = count; i < batch; ++i) filled.assign(part_of(shape, dim, {i, i + 1}), last);
  return filled;
}

}  // namespace

std::vector<Array> predict_in_batches(
    const Ir& graph, const Arrays& samples,
    const std::function<std::vector<Array>(const Arrays&)>& evaluate) {
  std::map<std::string, int64_t> batch_dims;
  Arrays feeds;
  int64_t count = 0;
  int64_t batch = 0;
  for (const auto& [name, array] : samples) {
    const int64_t dim = is_input(graph, name) ? batch_dim_of(graph, name) : -1;
    if (dim < 0 || dim >= std::ssize(array.shape())) {
      feeds[name] = array;
      continue;
    }
    if (!batch_dims.empty() && array.shape()[dim] != count) {
      throw ValueError(fmt::format("\"{}\" has {} samples, but \"{}\" has {}", name,
                                   array.shape()[dim], batch_dims.begin()->first, count));
    }
    batch_dims[name] = dim;
    count = array.shape()[dim];
    batch = graph.type(graph.sources.at(name)).shape[dim];
  }
  if (count == 0 || batch == 0)
    throw ValueError("predict needs one sample or more, for an input that has a batch dimension");

  std::vector<Array> joined;
  for (int64_t begin = 0; begin < count; begin += batch) {
    const Range range = {begin, std::min(begin + batch, count)};
    for (const auto& [name, dim] : batch_dims)
      feeds[name] = batch_of(samples.at(name), dim, range, batch);
    const std::vector<Array> results = evaluate(feeds);
    for (size_t i = 0; i < results.size(); ++i) {
      Shape shape = results[i].shape();
      if (shape.empty() || shape[0] != batch) {
        throw ValueError(
            fmt::format("output {} has shape {}, but predict needs a row for each of the batch's "
                        "{} samples. Ask "
                        "for a loss before its mean.",
                        i, to_string(shape), batch));
      }
      const Array rows = results[i].slice(part_of(shape, 0, {0, range.end - begin}));
      shape[0] = count;
      if (begin == 0) joined.emplace_back(rows.dtype(), shape);
      joined[i].assign(part_of(shape, 0, range), rows);
    }
  }
  return joined;
}

}  // namespace shardwright::internal
