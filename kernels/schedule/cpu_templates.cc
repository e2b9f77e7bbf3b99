// The templates on the CPU. Tasks are split by size alone, so no result depends on the thread
// count.
#include <algorithm>

#include "kernels/schedule/templates.h"

namespace shardwright::internal::codegen {
namespace {

constexpr int64_t kTaskElements = 16384;  // Some microseconds of work, on operands that fit in L2.
constexpr int64_t kLanes = 16;            // One AVX-512 register of floats, or two of AVX2.
constexpr int64_t kMostPartials = 64;
constexpr int64_t kWidestColumnBlock = 2048;
constexpr int64_t kMostUnrolled = 4;
constexpr int64_t kMostStreams = 8;  // The most that a core prefetches at once.

using LoopList = std::vector<int>;

// A tile size near `target`, in whole vectors if it is that large, and with no tail if possible.
int64_t tile_size(int64_t extent, int64_t target) {
  if (target < 4 * kLanes) return target;
  target -= target % kLanes;
  for (int64_t size = target; size > target / 2; size -= kLanes) {
    if (extent % size == 0) return size;
  }
  return target;
}

class CpuTemplates {
 public:
  CpuTemplates(const AccessAnalysis& analysis, const Pattern& pattern)
      : analysis_(analysis),
        pattern_(pattern),
        rows_(analysis.body().count(pattern.rows)),
        columns_(analysis.body().count(pattern.columns)),
        schedule_(analysis.body().extents) {}

  LoopSchedule run() {
    switch (pattern_.kind) {
      case Template::kPointwise:
        pointwise();
        break;
      case Template::kRow:
      case Template::kRowAndColumn:
        row();
        break;
      case Template::kSplitRow:
        split_row();
        break;
      case Template::kColumn:
      case Template::kSplitColumn:
        column();
        break;
      case Template::kGeneric:
        schedule_.reorder(share_rows(kTaskElements / columns_, false));
        break;
    }
    return schedule_;
  }

 private:
  struct Tiling {
    LoopList outer;
    LoopList inner;
  };

  void pointwise() {
    const Tiling tiling = tile_columns(kTaskElements);
    arrange(tiling.outer, tiling.inner);
    vectorize_last(tiling.inner);
  }

  void row() {
    const bool splits = pattern_.kind == Template::kRowAndColumn;
    const LoopList rows = share_rows(kTaskElements / columns_, splits);
    const LoopList columns = with_lanes(tile_columns(columns_).inner);
    schedule_.reorder(joined(rows, columns));
    if (columns_ <= kResidentRow) {
      cache_between_passes(schedule_, analysis_, pattern_, columns.front(), false);
    }
  }

  void split_row() {
    const int rows = schedule_.fuse(analysis_.ordered(pattern_.rows));
    const Tiling tiling = tile_columns(std::max(kTaskElements, columns_ / (4 * kMostPartials)));
    const int part = schedule_.fuse(tiling.outer);
    arrange({rows, part}, with_lanes(tiling.inner));
    schedule_.rfactor(part);
  }

  void column() {
    const bool splits = pattern_.kind == Template::kSplitColumn;
    if (!splits && rows_ <= kMostStreams && columns_ >= kMostPartials * kTaskElements)
      return short_column();
    // Memory gives wide blocks faster, so they widen while enough tasks are left.
    const int64_t width =
        splits ? kWidestColumnBlock : std::max(kTaskElements / rows_, columns_ / kMostPartials);
    const Tiling tiling = tile_columns(std::clamp(width, 4 * kLanes, kWidestColumnBlock));
    LoopList rows = splits ? share_rows(kTaskElements / columns_, true) : fuse_runs(pattern_.rows);
    LoopList tasks = tiling.outer;
    if (splits) {
      tasks.push_back(rows.front());
      rows.erase(rows.begin());
    }
    arrange(tasks, joined(rows, tiling.inner));
    vectorize_last(tiling.inner);
    for (const int term : analysis_.reductions()) schedule_.cache(term, rows.front());
  }

  // A few long rows are read side by side.
  void short_column() {
    Tiling tiling = tile_columns(kTaskElements);
    const int64_t width = std::min(schedule_.extent(tiling.inner.back()), 4 * kLanes);
    const LoopSchedule::Relation parts = schedule_.split(tiling.inner.back(), width);
    tiling.inner.back() = parts.outer;
    const LoopList rows = fuse_runs(pattern_.rows);
    arrange(tiling.outer, joined(joined(tiling.inner, rows), {parts.inner}));
    schedule_.vectorize(parts.inner);
    for (const int term : analysis_.reductions()) schedule_.cache(term, rows.front());
  }

  // A task loop over groups of rows, and the loop within a group.
  LoopList share_rows(int64_t group, bool factored) {
    // Each group of a factored loop writes a row of partials, which must stay a small part of it.
    if (factored) group = std::max({group, kLanes, divide_up(rows_, kMostPartials)});
    const LoopSchedule::Relation parts = schedule_.split(
        schedule_.fuse(analysis_.ordered(pattern_.rows)), std::clamp<int64_t>(group, 1, rows_));
    schedule_.parallel(parts.outer);
    if (factored) schedule_.rfactor(parts.outer);
    return {parts.outer, parts.inner};
  }

  LoopList fuse_runs(Bits indices) {
    LoopList loops;
    for (const std::vector<int>& run : analysis_.runs(indices))
      loops.push_back(schedule_.fuse(run));
    return loops;
  }

  // The inner loops cover at most `size` columns that are neighbours in memory.
  Tiling tile_columns(int64_t size) {
    Tiling tiling{fuse_runs(pattern_.columns), {}};
    while (!tiling.outer.empty() && size > 1) {
      int loop = tiling.outer.back();
      tiling.outer.pop_back();
      if (schedule_.extent(loop) > size) {
        const LoopSchedule::Relation parts =
            schedule_.split(loop, tile_size(schedule_.extent(loop), size));
        tiling.outer.push_back(parts.outer);
        loop = parts.inner;
        size = 0;
      }
      size /= schedule_.extent(loop);
      tiling.inner.insert(tiling.inner.begin(), loop);
    }
    return tiling;
  }

  // Vectorises the last loop that is not tiny. Tiny ones are unrolled, which decides their selects.
  void vectorize_last(const LoopList& loops) {
    int64_t copies = 1;
    bool has_vector = false;
    for (auto loop = loops.rbegin(); loop != loops.rend(); ++loop) {
      if (copies * schedule_.extent(*loop) <= kMostUnrolled) {
        copies *= schedule_.extent(*loop);
        schedule_.unroll(*loop);
      } else if (!has_vector) {
        has_vector = true;
        schedule_.vectorize(*loop);
      }
    }
  }

  // Splits lanes off the last loop, each with its own accumulator.
  LoopList with_lanes(LoopList loops) {
    const int64_t extent = schedule_.extent(loops.back());
    // Long rows take more accumulators, to hide the latency of an addition.
    const int64_t lanes = extent >= 64 * kLanes ? 2 * kLanes : std::min(extent, kLanes);
    const LoopSchedule::Relation parts = schedule_.split(loops.back(), lanes);
    schedule_.vectorize(parts.inner);
    schedule_.rfactor(parts.inner);
    loops.back() = parts.outer;
    loops.push_back(parts.inner);
    return loops;
  }

  void arrange(const LoopList& tasks, const LoopList& inner) {
    for (const int loop : tasks) schedule_.parallel(loop);
    schedule_.reorder(joined(tasks, inner));
  }

  static LoopList joined(LoopList first, const LoopList& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  const AccessAnalysis& analysis_;
  const Pattern& pattern_;
  int64_t rows_;
  int64_t columns_;
  LoopSchedule schedule_;
};

}  // namespace

LoopSchedule schedule_for_cpu(const AccessAnalysis& analysis, const Pattern& pattern) {
  return CpuTemplates(analysis, pattern).run();
}

}  // namespace shardwright::internal::codegen
