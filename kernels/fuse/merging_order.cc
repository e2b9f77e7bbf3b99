#include "kernels/fuse/merging_order.h"

#include <algorithm>
#include <numeric>

namespace shardwright::internal::fuse {
namespace {

constexpr size_t kMostGroupsSearched = 32;
constexpr int kMostEdgesSearched = 4096;

}  // namespace

MergingOrder::MergingOrder(std::vector<std::vector<int>> producers)
    : producers_(std::move(producers)), consumers_(producers_.size()), group_(producers_.size()) {
  std::iota(group_.begin(), group_.end(), 0);
  place_ = group_;
  for (int node : group_) {
    members_.push_back({node});
    for (int producer : producers_[node]) consumers_[producer].push_back(node);
  }
}

std::optional<std::vector<int>> MergingOrder::reached_between(int from, int to,
                                                              const Edges& edges) const {
  const int low = std::min(place_[from], place_[to]);
  const int high = std::max(place_[from], place_[to]);
  std::vector<int> reached{from};
  int searched = 0;
  for (size_t next = 0; next < reached.size(); ++next) {
    for (int member : members_[reached[next]]) {
      for (int node : edges[member]) {
        const int group = group_[node];
        if ((group == to && next > 0) || ++searched > kMostEdgesSearched) return std::nullopt;
        if (place_[group] <= low || place_[group] >= high) continue;
        if (std::find(reached.begin(), reached.end(), group) != reached.end()) continue;
        if (reached.size() > kMostGroupsSearched) return std::nullopt;
        reached.push_back(group);
      }
    }
  }
  reached.erase(reached.begin());
  std::sort(reached.begin(), reached.end(), [&](int a, int b) { return place_[a] < place_[b]; });
  return reached;
}

// Gives both groups one place, after all that `late` needs and before all that needs `early`.
bool MergingOrder::make_adjacent(int early, int late) {
  const auto before = reached_between(late, early, producers_);
  if (!before) return false;
  if (before->empty()) {
    place_[late] = place_[early];
    return true;
  }
  const auto after = reached_between(early, late, consumers_);
  if (!after) return false;
  if (after->empty()) {
    place_[early] = place_[late];
    return true;
  }
  std::vector<int> moved = *before;
  moved.push_back(early);
  moved.push_back(late);
  moved.insert(moved.end(), after->begin(), after->end());
  std::vector<int> places;
  places.reserve(moved.size());
  for (int group : moved) places.push_back(place_[group]);
  std::sort(places.begin(), places.end());
  for (size_t i = 0; i < moved.size(); ++i) place_[moved[i]] = places[i];
  place_[late] = place_[early];
  return true;
}

bool MergingOrder::merge(int a, int b) {
  if (!(place_[a] < place_[b] ? make_adjacent(a, b) : make_adjacent(b, a))) return false;
  for (int member : members_[b]) group_[member] = a;
  const auto added = members_[a].insert(members_[a].end(), members_[b].begin(), members_[b].end());
  std::inplace_merge(members_[a].begin(), added, members_[a].end());
  members_[b].clear();
  return true;
}

std::vector<int> MergingOrder::groups() const {
  std::vector<int> result;
  for (int node = 0; node < group_.size(); ++node) {
    if (group_[node] == node) result.push_back(node);
  }
  std::sort(result.begin(), result.end(), [&](int a, int b) { return place_[a] < place_[b]; });
  return result;
}

}  // namespace shardwright::internal::fuse
