#include "core/op/attributes.h"

#include <fmt/format.h>

#include "core/base/promotion.h"
#include "core/expr/body.h"

namespace shardwright::internal {

const Attr& number_in(const Attrs& attrs, const std::string& name) {
  const auto found = attrs.find(name);
  if (found == attrs.end()) throw TypeError(fmt::format("it needs the number `{}`", name));
  real_of(found->second);  // This throws unless it is a number.
  return found->second;
}

int64_t axis_of(const Attrs& attrs, size_t ndim) {
  return checked_axis(attr<int64_t>(attrs, "axis"), ndim);
}

std::vector<bool> chosen_dims(const Axes& axes, size_t ndim) {
  std::vector<bool> chosen(ndim, axes.empty());
  for (int64_t axis : axes) {
    const int64_t dim = checked_axis(axis, ndim);
    if (chosen[dim]) throw ValueError(fmt::format("axis {} is given twice", dim));
    chosen[dim] = true;
  }
  return chosen;
}

}  // namespace shardwright::internal
