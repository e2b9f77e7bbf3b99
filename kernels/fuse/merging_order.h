// An order of a dependency graph that stays valid while its nodes are merged into groups.
#pragma once

#include <optional>
#include <vector>

namespace shardwright::internal::fuse {

// Pearce and Kelly's dynamic topological order, with a bound on each search so that the time for a
// whole graph stays near linear. A group is known by one of its members.
class MergingOrder {
 public:
  // `producers[i]` are the nodes, all below i, that node i must follow.
  explicit MergingOrder(std::vector<std::vector<int>> producers);

  int group_of(int node) const { return group_[node]; }
  // In rising order.
  const std::vector<int>& members(int group) const { return members_[group]; }

  // Moves the members of group `b` into group `a`. It refuses if another group must run between
  // the two, or if that takes too long to rule out. The merged group runs as early as the earlier
  // did, where its inputs allow it.
  bool merge(int a, int b);

  // In the order in which they run.
  std::vector<int> groups() const;

 private:
  using Edges = std::vector<std::vector<int>>;

  // The groups placed between `from` and `to` that `edges` lead to from `from`, in order; nothing
  // if one of them leads on to `to`.
  std::optional<std::vector<int>> reached_between(int from, int to, const Edges& edges) const;
  bool make_adjacent(int early, int late);

  Edges producers_;
  Edges consumers_;
  std::vector<int> group_;
  std::vector<std::vector<int>> members_;
  std::vector<int> place_;
};

}  // namespace shardwright::internal::fuse
