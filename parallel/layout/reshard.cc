#include "parallel/layout/reshard.h"

#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

class Resharder {
 public:
  Resharder(TensorLayout from, const TensorLayout& to) : now_(std::move(from)), to_(to) {}

  std::vector<Move> run() {
    slice();
    if (now_.partial != to_.partial) {
      reduce();
      slice();
    }
    if (now_ != to_) exchange();
    return std::move(moves_);
  }

 private:
  void add(TransferKind kind, TensorLayout layout, AxisList group) {
    now_ = std::move(layout);
    moves_.push_back({kind, now_, as_set(std::move(group))});
  }

  // The present layout with each dimension of the goal that only adds axes that `accept` takes.
  template <typename Accept>
  std::pair<TensorLayout, AxisList> refined(const Accept& accept) const {
    TensorLayout layout = now_;
    AxisList added;
    for (size_t d = 0; d < layout.dims.size(); ++d) {
      const std::optional<AxisList> axes = added_axes(now_.dims[d], to_.dims[d]);
      if (!axes || axes->empty() || !accept(*axes)) continue;
      layout.dims[d] = to_.dims[d];
      added = joined(added, *axes);
    }
    return {layout, added};
  }

  // Shards the tensor by the axes along which it is replicated, which moves no data.
  void slice() {
    const AxisList used = joined(sharded_axes(now_), now_.partial);
    const auto [layout, added] =
        refined([&](const AxisList& axes) { return independent(used, axes); });
    if (!added.empty()) add(TransferKind::kSlice, layout, {});
  }

  void reduce() {
    const AxisList group = now_.partial;
    const auto [layout, added] =
        refined([&](const AxisList& axes) { return subtract(group, axes).has_value(); });
    if (as_set(added) == group)
      return add(TransferKind::kReduceScatter, {.dims = layout.dims}, group);
    add(TransferKind::kAllReduce, {.dims = now_.dims}, group);
  }

  void exchange() {
    AxisList lost;
    AxisList gained;
    bool nested = same_micro_batches(now_, to_);
    for (size_t d = 0; d < now_.dims.size() && nested; ++d) {
      if (const auto fewer = added_axes(to_.dims[d], now_.dims[d])) {
        lost = joined(lost, *fewer);
      } else if (const auto more = added_axes(now_.dims[d], to_.dims[d])) {
        gained = joined(gained, *more);
      } else {
        nested = false;
      }
    }
    if (nested && gained.empty() && !lost.empty()) return add(TransferKind::kAllGather, to_, lost);
    if (nested && !lost.empty() && as_set(lost) == as_set(gained))
      return add(TransferKind::kAllToAll, to_, lost);
    const AxisList group = exchange_group(now_, to_);
    add(group.empty() ? TransferKind::kSlice : TransferKind::kSend, to_, group);
  }

  TensorLayout now_;
  const TensorLayout& to_;
  std::vector<Move> moves_;
};

}  // namespace

std::vector<Move> reshard(const TensorLayout& from, const TensorLayout& to) {
  return Resharder(from, to).run();
}

AxisList exchange_group(const TensorLayout& from, const TensorLayout& to) {
  AxisList group;
  for (size_t d = 0; d < from.dims.size(); ++d) {
    if (added_axes(from.dims[d], to.dims[d])) continue;
    const auto lost = added_axes(to.dims[d], from.dims[d]);
    group = joined(group, lost ? *lost : sharded_axes(from.dims[d]));
  }
  return as_set(device_axes(group));
}

}  // namespace shardwright::internal
