#include "parallel/layout/region.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

// `repeats` runs of `length` indices of one dimension, evenly spaced on both sides.
struct Runs {
  int64_t length = 0;
  int64_t from = 0;
  int64_t to = 0;
  int64_t repeats = 1;
  int64_t from_step = 0;
  int64_t to_step = 0;
};

// Finds ascending indices' places among those that a list of ranges holds.
class Cursor {
 public:
  explicit Cursor(const std::vector<Range>& ranges) : range_(ranges.begin()) {}

  int64_t place_of(int64_t index) {
    for (; range_->end <= index; ++range_) passed_ += range_->size();
    return passed_ + index - range_->begin;
  }

 private:
  std::vector<Range>::const_iterator range_;
  int64_t passed_ = 0;
};

std::vector<Runs> runs_of(const std::vector<Range>& part, const std::vector<Range>& from,
                          const std::vector<Range>& to) {
  Cursor source(from);
  Cursor target(to);
  std::vector<Runs> single;
  for (const Range& range : part) {
    const Runs next{range.size(), source.place_of(range.begin), target.place_of(range.begin)};
    Runs* last = single.empty() ? nullptr : &single.back();
    if (last != nullptr && last->from + last->length == next.from &&
        last->to + last->length == next.to) {
      last->length += next.length;
    } else {
      single.push_back(next);
    }
  }
  std::vector<Runs> repeated;
  for (const Runs& next : single) {
    if (!repeated.empty() && repeated.back().length == next.length) {
      Runs& last = repeated.back();
      if (last.repeats == 1) {
        last.from_step = next.from - last.from;
        last.to_step = next.to - last.to;
      }
      if (next.from == last.from + last.repeats * last.from_step &&
          next.to == last.to + last.repeats * last.to_step) {
        ++last.repeats;
        continue;
      }
    }
    repeated.push_back(next);
  }
  return repeated;
}

Shape extents_of(const Region& region) {
  Shape shape(region.size());
  for (size_t d = 0; d < region.size(); ++d) {
    for (const Range& range : region[d]) shape[d] += range.size();
  }
  return shape;
}

// Adds an inner dimension to both sides of a copy, as part of the last one where it can be.
void add_dimension(Call& copy, int64_t extent, int64_t from_stride, int64_t to_stride) {
  if (extent == 1) return;
  View& from = copy.inputs[0];
  View& to = copy.outputs[0];
  if (!from.shape.empty() && from.strides.back() == extent * from_stride &&
      to.strides.back() == extent * to_stride) {
    from.shape.back() *= extent;
    from.strides.back() = from_stride;
    to.strides.back() = to_stride;
  } else {
    from.shape.push_back(extent);
    from.strides.push_back(from_stride);
    to.strides.push_back(to_stride);
  }
  to.shape = from.shape;
}

}  // namespace

Region region_of(const TensorLayout& layout, Holder holder) {
  Region region;
  for (const DimLayout& dim : layout.dims) region.push_back(local_ranges(dim, holder));
  return region;
}

Region intersect(const Region& a, const Region& b) {
  Region result(a.size());
  for (size_t d = 0; d < a.size(); ++d) {
    auto x = a[d].begin();
    auto y = b[d].begin();
    while (x != a[d].end() && y != b[d].end()) {
      const Range both{std::max(x->begin, y->begin), std::min(x->end, y->end)};
      if (both.size() > 0) result[d].push_back(both);
      ++(x->end < y->end ? x : y);
    }
  }
  return result;
}

int64_t size_of_region(const Region& region) { return element_count(extents_of(region)); }

std::vector<Call> copies_of(const Region& part, const Placed& from, const Placed& to, DType dtype) {
  if (size_of_region(part) == 0) return {};
  const Shape from_strides = dense_strides(extents_of(from.region));
  const Shape to_strides = dense_strides(extents_of(to.region));
  std::vector<Call> copies = {{.kind = CallKind::kCopy,
                               .name = "reshard",
                               .inputs = {{from.buffer, dtype, from.offset}},
                               .outputs = {{to.buffer, dtype, to.offset}}}};
  for (size_t d = 0; d < part.size(); ++d) {
    std::vector<Call> longer;
    for (const Runs& runs : runs_of(part[d], from.region[d], to.region[d])) {
      for (Call copy : copies) {
        copy.inputs[0].offset += runs.from * from_strides[d];
        copy.outputs[0].offset += runs.to * to_strides[d];
        add_dimension(copy, runs.repeats, runs.from_step * from_strides[d],
                      runs.to_step * to_strides[d]);
        add_dimension(copy, runs.length, from_strides[d], to_strides[d]);
        longer.push_back(std::move(copy));
      }
    }
    copies = std::move(longer);
  }
  return copies;
}

int64_t run_within(const Region& part, const Region& whole) {
  const std::vector<Call> copies = copies_of(part, {whole}, {part}, DType::kBool);
  if (copies.size() != 1) return -1;
  const View& view = copies[0].inputs[0];
  return view.strides == dense_strides(view.shape) ? view.offset : -1;
}

}  // namespace shardwright::internal
