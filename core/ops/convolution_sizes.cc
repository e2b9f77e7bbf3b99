#include "core/ops/convolution_sizes.h"

#include <fmt/format.h>

#include "core/base/checks.h"
#include "core/base/error.h"

namespace shardwright::internal {

Convolution::Convolution(const Attrs& attrs, const Shape& first, const Shape& second,
                         const Shape& result) {
  const std::string& name = choice_in(attrs, "wanted", {"x", "w", "y"});
  order = name == "y"   ? std::array{kX, kW, kY}
          : name == "x" ? std::array{kY, kW, kX}
                        : std::array{kX, kY, kW};
  wanted = order[2];
  shapes[order[0]] = first;
  shapes[order[1]] = second;
  shapes[wanted] = result;
  const auto& [x, w, y] = shapes;
  const size_t dims = x.size() - 2;
  bool fits = x.size() > 2 && dims <= kMostSpatialDims && w.size() == x.size() &&
              y.size() == x.size() && y[0] == x[0] && y[1] == w[0] &&
              x[1] == groups() * channels() && w[0] == std::max<int64_t>(groups(), 1) * outputs();
  if (fits) {
    stride = per_dimension(attrs, "stride", dims, 1);
    padding = per_dimension(attrs, "padding", dims, 0);
    dilation = per_dimension(attrs, "dilation", dims, 1);
  }
  for (size_t d = 0; fits && d < dims; ++d)
    fits = y[d + 2] == window_count(x[d + 2] + 2 * padding[d], w[d + 2], stride[d], dilation[d]);
  if (fits) return;
  throw ValueError(
      fmt::format("no convolution of {} by {} gives {}", to_string(x), to_string(w), to_string(y)));
}

Shape Convolution::as_product() const {
  const int64_t places = batch() * element_count(spatial(kY));
  const int64_t patch = channels() * element_count(spatial(kW));
  if (wanted == kY) return {groups(), places, outputs(), patch};
  return wanted == kX ? Shape{groups(), places, patch, outputs()}
                      : Shape{groups(), outputs(), patch, places};
}

std::vector<int> channels_last_order(size_t dims) {
  std::vector<int> order = {0};
  for (int dim = 2; dim < dims; ++dim) order.push_back(dim);
  order.push_back(1);
  return order;
}

Shape channels_last_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  int64_t inner = shape[1];
  for (size_t dim = shape.size() - 1; dim >= 2; inner *= shape[dim--]) strides[dim] = inner;
  strides[0] = inner;
  return strides;
}

int64_t window_count(int64_t padded_size, int64_t window, int64_t stride, int64_t dilation) {
  constexpr int64_t kWidestWindow = int64_t{1} << 24;
  const int64_t span =
      (checked_count("a window's size", window, 1, kWidestWindow) - 1) * dilation + 1;
  if (span <= padded_size) return (padded_size - span) / stride + 1;
  throw ValueError(fmt::format("a window spans {} elements, but there are only {} with the padding",
                               span, padded_size));
}

Shape per_dimension(const Attrs& attrs, const std::string& name, size_t dims, int64_t least) {
  constexpr int64_t kLargest = int64_t{1} << 24;
  Shape numbers = attr<Shape>(attrs, name);
  if (numbers.empty() && name == "stride") numbers = {1};
  if (numbers.size() == 1) numbers.resize(dims, int64_t{numbers[0]});
  if (numbers.size() != dims) {
    throw ValueError(
        fmt::format("{} is {}, but must have one number, or {}", name, to_string(numbers), dims));
  }
  for (const int64_t number : numbers) checked_count(name, number, least, kLargest);
  return numbers;
}

Shape padding_of(const Attrs& attrs, size_t dims) {
  if (attr<Shape>(attrs, "padding").size() == 2 * dims)
    return per_dimension(attrs, "padding", 2 * dims, 0);
  const Shape before = per_dimension(attrs, "padding", dims, 0);
  Shape both = before;
  both.insert(both.end(), before.begin(), before.end());
  return both;
}

}  // namespace shardwright::internal
