#include "core/graph/strategy.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/base/error.h"

namespace shardwright {
namespace {

constexpr std::string_view kWhole = "None";

// The items as Python writes a tuple.
std::string tuple_of(const std::vector<std::string>& items) {
  return fmt::format("({}{})", fmt::join(items, ", "), items.size() == 1 ? "," : "");
}

}  // namespace

Sharding::Sharding(std::vector<int64_t> counts) : counts_(std::move(counts)) {
  if (std::any_of(counts_.begin(), counts_.end(), [](int64_t count) { return count < 1; })) {
    throw ValueError(
        fmt::format("the counts {} must each be at least 1; a count of 1 leaves a dimension whole",
                    to_string()));
  }
}

Sharding Sharding::in_blocks(int64_t dim, int64_t count) const {
  const auto dims = static_cast<int64_t>(ndim());
  if (!is_named() || dim < -dims || dim >= dims || count < 1) {
    throw ValueError(
        fmt::format("in_blocks({}, {}) of {} needs a Layout's sharding, one of its dimensions, and "
                    "a count of at least 1",
                    dim, count, to_string()));
  }
  Sharding result = *this;
  result.blocks_.resize(ndim(), 1);
  result.blocks_[(dim + dims) % dims] = count;
  return result;
}

std::string Sharding::to_string() const {
  std::vector<std::string> dims;
  for (int64_t count : counts_) dims.push_back(std::to_string(count));
  for (const std::vector<int>& axes : axes_) {
    std::vector<std::string> names;
    names.reserve(axes.size());
    for (int axis : axes) names.push_back(names_[axis]);
    if (names.empty()) names.emplace_back(kWhole);
    const int64_t count = blocks(dims.size());
    dims.push_back((count > 1 ? fmt::format("{} x ", count) : "") +
                   (names.size() == 1 ? names[0] : tuple_of(names)));
  }
  return tuple_of(dims);
}

std::string to_string(const Strategy& strategy) {
  std::vector<std::string> items;
  for (const Sharding& sharding : strategy) items.push_back(sharding.to_string());
  return tuple_of(items);
}

Layout::Layout(Shape device_matrix, std::vector<std::string> names)
    : device_matrix_(std::move(device_matrix)), names_(std::move(names)) {
  const std::string what =
      fmt::format("the layout {} named {}", to_string(device_matrix_), tuple_of(names_));
  if (names_.empty() || names_.size() != device_matrix_.size()) {
    throw ValueError(what + " needs at least one axis, and one name for each");
  }
  const auto inferred = std::count(device_matrix_.begin(), device_matrix_.end(), -1);
  const auto positive = std::count_if(device_matrix_.begin(), device_matrix_.end(),
                                      [](int64_t size) { return size > 0; });
  if (inferred > 1 || inferred + positive != std::ssize(device_matrix_)) {
    throw ValueError(what + " needs sizes of at least 1, of which one may be -1");
  }
  std::set<std::string_view> seen = {kWhole, ""};
  for (const std::string& name : names_) {
    if (!seen.insert(name).second) {
      throw ValueError(what + " needs names that differ, and are neither empty nor \"None\"");
    }
  }
}

Sharding Layout::operator()(const std::vector<Names>& dims) const {
  Sharding sharding;
  sharding.device_matrix_ = device_matrix_;
  sharding.names_ = names_;
  std::set<int> used;
  for (const Names& dim : dims) {
    std::vector<int>& axes = sharding.axes_.emplace_back();
    for (const std::string& name : dim.names) {
      if (name == kWhole) continue;
      const auto found = std::find(names_.begin(), names_.end(), name);
      if (found == names_.end()) {
        throw ValueError(
            fmt::format("the layout has no axis \"{}\"; it has {}", name, tuple_of(names_)));
      }
      axes.push_back(static_cast<int>(found - names_.begin()));
      if (!used.insert(axes.back()).second) {
        throw ValueError(
            fmt::format("the axis \"{}\" is named twice, but can shard a tensor only once", name));
      }
    }
  }
  return sharding;
}

}  // namespace shardwright
