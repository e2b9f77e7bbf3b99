// Sharding annotations, as users write them.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "core/base/types.h"

namespace shardwright {

class Layout;

// The sharding of one tensor: a count for each dimension, as in {2, 1}, or what a Layout gives.
class Sharding {
 public:
  // A count below 1 is a ValueError.
  Sharding(std::initializer_list<int64_t> counts) : Sharding(std::vector<int64_t>(counts)) {}
  explicit Sharding(std::vector<int64_t> counts = {});

  bool is_named() const { return !device_matrix_.empty(); }
  size_t ndim() const { return is_named() ? axes_.size() : counts_.size(); }
  // For a sharding that is not named: the number of shards along each dimension.
  const std::vector<int64_t>& counts() const { return counts_; }
  // For a named one: the Layout's device matrix and names, and the axes that shard each dimension.
  const Shape& device_matrix() const { return device_matrix_; }
  const std::vector<std::string>& axis_names() const { return names_; }
  const std::vector<std::vector<int>>& axes() const { return axes_; }

  // This sharding, where dimension `dim` is `count` equal blocks and each of those is sharded, as
  // Q, K and V are in a fused projection. It must be named.
  Sharding in_blocks(int64_t dim, int64_t count) const;
  int64_t blocks(size_t dim) const { return dim < blocks_.size() ? blocks_[dim] : 1; }

  // `(2, 1)`, or `(mp, (sp, dp))`, or `(None, 3 x mp)`.
  std::string to_string() const;

 private:
  friend class Layout;

  std::vector<int64_t> counts_;
  Shape device_matrix_;
  std::vector<std::string> names_;
  std::vector<std::vector<int>> axes_;
  std::vector<int64_t> blocks_;
};

// One Sharding for each input, or for each output.
using Strategy = std::vector<Sharding>;

std::string to_string(const Strategy& strategy);

// A device matrix (a device mesh) with named axes. Ranks fill it row-major.
class Layout {
 public:
  // The axes that shard one dimension, outermost first. "None" leaves it replicated.
  struct Names {
    // NOLINTBEGIN(google-explicit-constructor): so that one name needs no braces.
    Names(const char* name) : names{name} {}
    Names(std::string name) : names{std::move(name)} {}
    // NOLINTEND(google-explicit-constructor)
    Names(std::initializer_list<std::string> list) : names(list) {}

    std::vector<std::string> names;
  };

  // One size may be -1, which takes the devices that the others leave.
  Layout(Shape device_matrix, std::initializer_list<std::string> names)
      : Layout(std::move(device_matrix), std::vector<std::string>(names)) {}
  Layout(Shape device_matrix, std::vector<std::string> names);

  // `layout({"mp", {"sp", "dp"}})`. An unknown axis, or one named twice, is a ValueError.
  Sharding operator()(const std::vector<Names>& dims) const;

 private:
  Shape device_matrix_;
  std::vector<std::string> names_;
};

}  // namespace shardwright
