#include "parallel/layout/route.h"

#include <algorithm>

#include "parallel/layout/factors.h"
#include "parallel/layout/region.h"

namespace shardwright::internal {
namespace {

void append(std::vector<Call>& calls, const std::vector<Call>& more) {
  calls.insert(calls.end(), more.begin(), more.end());
}

class Router {
 public:
  Router(const Transfer& transfer, int stage_ranks, Holder holder)
      : transfer_(transfer),
        stage_ranks_(stage_ranks),
        holder_(holder),
        width_(size_of(transfer.dtype)),
        source_(region_of(transfer.from, holder)),
        result_(region_of(transfer.to, holder)),
        members_(group_of(holder.rank, transfer.group)) {}

  Route run(int stage) {
    if (transfer_.kind == TransferKind::kAllReduce) {
      route_.count = size_of_region(source_);
      route_.sends = {{kSourceArea, 0, route_.count * width_}};
      route_.receives = {{kResultArea, 0, route_.count * width_}};
    } else if (transfer_.kind == TransferKind::kAllGather) {
      const std::vector<Region> parts = members_shards(transfer_.from);
      route_.sends = {side({source_}, source_, kSourceArea)};
      route_.receives = {side(parts, result_, kResultArea)};
    } else if (transfer_.kind == TransferKind::kReduceScatter) {
      route_.sends = {side(members_shards(transfer_.to), source_, kSourceArea)};
      route_.receives = {side({result_}, result_, kResultArea)};
    } else {
      exchange(stage);
    }
    return std::move(route_);
  }

 private:
  Region shard_of(const TensorLayout& layout, int member) const {
    return region_of(layout, {member, holder_.micro_batch});
  }

  // Each member's shard of `layout`. It also sets the route's count, to the size of the largest.
  std::vector<Region> members_shards(const TensorLayout& layout) {
    std::vector<Region> shards;
    for (int member : members_) {
      shards.push_back(shard_of(layout, member));
      route_.count = std::max(route_.count, size_of_region(shards.back()));
    }
    return shards;
  }

  // Memory with `parts` of `whole` one after another, `count` elements apart: `whole` itself if
  // they lie so there, and otherwise staging memory that they are copied to or from.
  Stretch stretch(const std::vector<Region>& parts, int64_t count, const Region& whole, Area area) {
    const int64_t bytes = std::ssize(parts) * count * width_;
    const int64_t first = run_within(parts[0], whole);
    bool direct = first >= 0;
    for (int64_t i = 0; direct && i < std::ssize(parts); ++i) {
      direct =
          size_of_region(parts[i]) == count && run_within(parts[i], whole) == first + i * count;
    }
    if (direct) return {area, first * width_, bytes};

    const int64_t offset = route_.staging_bytes;
    route_.staging_bytes += (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      const Placed staged{parts[i], kStagingArea, offset / width_ + i * count};
      if (area == kSourceArea) {
        append(route_.before, copies_of(parts[i], {whole, area}, staged, transfer_.dtype));
      } else {
        append(route_.after, copies_of(parts[i], staged, {whole, area}, transfer_.dtype));
      }
    }
    return {kStagingArea, offset, bytes};
  }

  Stretch side(const std::vector<Region>& parts, const Region& whole, Area area) {
    return stretch(parts, route_.count, whole, area);
  }

  void add_message(const Region& part, Area area, int peer) {
    const int64_t count = size_of_region(part);
    if (count == 0) return;
    Stretch message = stretch({part}, count, area == kSourceArea ? source_ : result_, area);
    message.peer = peer;
    (area == kSourceArea ? route_.sends : route_.receives).push_back(message);
  }

  void exchange(int stage) {
    for (int member : members_) {
      if (transfer_.from_stage == transfer_.to_stage && member == holder_.rank) {
        append(route_.before, copies_of(intersect(source_, result_), {source_, kSourceArea},
                                        {result_, kResultArea}, transfer_.dtype));
        continue;
      }
      if (stage == transfer_.from_stage) {
        add_message(intersect(source_, shard_of(transfer_.to, member)), kSourceArea,
                    transfer_.to_stage * stage_ranks_ + member);
      }
      if (stage == transfer_.to_stage) {
        add_message(intersect(shard_of(transfer_.from, member), result_), kResultArea,
                    transfer_.from_stage * stage_ranks_ + member);
      }
    }
  }

  const Transfer& transfer_;
  int stage_ranks_;
  Holder holder_;
  int64_t width_;
  Region source_;
  Region result_;
  std::vector<int> members_;
  Route route_;
};

bool is_even(const TensorLayout& layout) {
  return std::all_of(layout.dims.begin(), layout.dims.end(), [](const DimLayout& dim) {
    return std::all_of(dim.begin(), dim.end(),
                       [](const Factor& factor) { return internal::is_even(factor); });
  });
}

}  // namespace

bool is_named(TransferKind kind) {
  return kind == TransferKind::kAllReduce || kind == TransferKind::kAllGather ||
         kind == TransferKind::kReduceScatter;
}

Route route_of(const Transfer& transfer, int stage_ranks, int stage, Holder holder) {
  return Router(transfer, stage_ranks, holder).run(stage);
}

int64_t most_staging_bytes(const Transfer& transfer, int stage_ranks, int stage,
                           int micro_batches) {
  // These move whole shards, or nothing between ranks.
  if (transfer.kind == TransferKind::kSlice || transfer.from.dims == transfer.to.dims) return 0;
  if (transfer.kind != TransferKind::kSend && is_even(transfer.from) && is_even(transfer.to)) {
    return route_of(transfer, stage_ranks, stage, {}).staging_bytes;
  }
  const int times =
      has_micro_batch_axis(joined(sharded_axes(transfer.from), sharded_axes(transfer.to)))
          ? micro_batches
          : 1;
  int64_t most = 0;
  for (int rank = 0; rank < stage_ranks; ++rank) {
    for (int t = 0; t < times; ++t)
      most = std::max(most, route_of(transfer, stage_ranks, stage, {rank, t}).staging_bytes);
  }
  return most;
}

}  // namespace shardwright::internal
