#include "parallel/layout/layout.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardwright::internal {
namespace {

int64_t digit_of(Axis axis, Holder holder) {
  return axis.is_micro_batch() ? holder.micro_batch : holder.rank / axis.stride % axis.size;
}

// ceil(block * size / count), without forming a product that could overflow.
int64_t block_start(int64_t block, int64_t size, int64_t count) {
  return block * (size / count) + (block * (size % count) + count - 1) / count;
}

std::string describe_axes(const AxisList& axes) {
  std::string text;
  for (Axis axis : axes) {
    text += axis.is_micro_batch() ? fmt::format("/t{}", axis.size)
                                  : fmt::format("/{}@{}", axis.size, axis.stride);
  }
  return text;
}

}  // namespace

int64_t block_count(const AxisList& axes) {
  int64_t count = 1;
  for (Axis axis : axes) count *= axis.size;
  return count;
}

Range block_of(const Factor& factor, Holder holder) {
  int64_t block = 0;
  for (Axis axis : factor.axes) block = block * axis.size + digit_of(axis, holder);
  const int64_t count = block_count(factor.axes);
  return {block_start(block, factor.size, count), block_start(block + 1, factor.size, count)};
}

TensorLayout whole_layout(const Shape& shape) {
  TensorLayout layout;
  for (int64_t size : shape) layout.dims.push_back({Factor{size, {}}});
  return layout;
}

Shape global_shape(const TensorLayout& layout) {
  Shape shape(layout.dims.size(), 1);
  for (size_t d = 0; d < shape.size(); ++d) {
    for (const Factor& factor : layout.dims[d]) shape[d] *= factor.size;
  }
  return shape;
}

int64_t local_extent(const DimLayout& dim, Holder holder) {
  int64_t extent = 1;
  for (const Factor& factor : dim) extent *= block_of(factor, holder).size();
  return extent;
}

Shape local_shape(const TensorLayout& layout, Holder holder) {
  Shape shape;
  shape.reserve(layout.dims.size());
  for (const DimLayout& dim : layout.dims) shape.push_back(local_extent(dim, holder));
  return shape;
}

std::vector<Range> local_ranges(const DimLayout& dim, Holder holder) {
  if (local_extent(dim, holder) == 0) return {};
  std::vector<Range> ranges = {{0, 1}};
  for (const Factor& factor : dim) {
    const Range block = block_of(factor, holder);
    std::vector<Range> finer;
    for (const Range& range : ranges) {
      if (block.size() == factor.size) {
        finer.push_back({range.begin * factor.size, range.end * factor.size});
        continue;
      }
      for (int64_t i = range.begin; i < range.end; ++i) {
        finer.push_back({i * factor.size + block.begin, i * factor.size + block.end});
      }
    }
    ranges = std::move(finer);
  }
  return ranges;
}

std::vector<ShardBox> shard_boxes(const TensorLayout& layout, Holder holder) {
  std::vector<ShardBox> boxes(1);
  for (const DimLayout& dim : layout.dims) {
    const std::vector<Range> ranges = local_ranges(dim, holder);
    std::vector<ShardBox> longer;
    for (const ShardBox& box : boxes) {
      int64_t held = 0;
      for (const Range& range : ranges) {
        ShardBox& next = longer.emplace_back(box);
        next.global.push_back(range);
        next.local.push_back({held, held + range.size()});
        held += range.size();
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

AxisList sharded_axes(const DimLayout& dim) {
  AxisList axes;
  for (const Factor& factor : dim) axes.insert(axes.end(), factor.axes.begin(), factor.axes.end());
  return axes;
}

AxisList sharded_axes(const TensorLayout& layout) {
  AxisList axes;
  for (const DimLayout& dim : layout.dims) {
    for (Axis axis : sharded_axes(dim)) axes.push_back(axis);
  }
  return axes;
}

bool has_micro_batch_axis(const AxisList& axes) {
  return std::any_of(axes.begin(), axes.end(), [](Axis axis) { return axis.is_micro_batch(); });
}

AxisList device_axes(AxisList axes) {
  axes.erase(std::remove_if(axes.begin(), axes.end(), std::mem_fn(&Axis::is_micro_batch)),
             axes.end());
  return axes;
}

std::vector<int> group_of(int64_t rank, const AxisList& axes) {
  std::vector<int> group = {static_cast<int>(rank)};
  for (Axis axis : device_axes(axes)) {
    const int64_t own = digit_of(axis, {rank, 0});
    std::vector<int> wider;
    for (int member : group) {
      for (int64_t digit = 0; digit < axis.size; ++digit) {
        wider.push_back(static_cast<int>(member + (digit - own) * axis.stride));
      }
    }
    group = std::move(wider);
  }
  std::sort(group.begin(), group.end());
  return group;
}

int64_t first_replica(const TensorLayout& layout, int64_t rank) {
  int64_t first = 0;
  for (Axis axis : sharded_axes(layout)) first += digit_of(axis, {rank, 0}) * axis.stride;
  return first;
}

bool is_first_replica(const TensorLayout& layout, int64_t rank) {
  return first_replica(layout, rank) == rank;
}

std::string describe(const TensorLayout& layout) {
  std::vector<std::string> dims;
  for (const DimLayout& dim : layout.dims) {
    std::vector<std::string> factors;
    for (const Factor& factor : dim)
      factors.push_back(std::to_string(factor.size) + describe_axes(factor.axes));
    dims.push_back(fmt::format("{}", fmt::join(factors, " x ")));
  }
  std::string text = fmt::format("[{}]", fmt::join(dims, ", "));
  if (layout.partial.empty()) return text;
  return fmt::format("{} partial {} {}", text, describe(layout.combiner),
                     describe_axes(layout.partial).substr(1));
}

}  // namespace shardwright::internal
